"""A recipe's `scheme`: a grid, before its group size is fitted to a model."""

from typing import Annotated, Any, Literal, Self, get_args

from pydantic import BeforeValidator, PlainValidator, model_validator

from quantkit.formats.weight import GROUP_MULTIPLE, MXFP4_GROUP, NVFP4_GROUP
from quantkit.passes.settings import Settings, mistake, unquoted

_Bits = Literal[2, 3, 4, 5, 6, 8]
Width = Annotated[_Bits, BeforeValidator(unquoted)]
WIDTHS: tuple[int, ...] = get_args(_Bits)


def _misfit(size: object) -> str:
    return (
        f"The group size {size!r} is not one that the kernels take. "
        f"Use a multiple of {GROUP_MULTIPLE} or, in a recipe, auto or row."
    )


def _group_size(given: Any) -> Any:
    size = unquoted(given)
    if size not in ("auto", "row", "block") and not (isinstance(size, int) and size > 0):
        raise mistake(_misfit(given))
    return size


class SchemeSettings(Settings):
    bits: Width
    type: Literal["int", "float", "k-quant"] = "int"
    symmetric: bool = True
    group_size: Annotated[int | Literal["auto", "row", "block"], PlainValidator(_group_size)] = (
        "auto"
    )
    activations: Literal["dynamic", "static"] | None = None

    @property
    def is_fp4(self) -> bool:
        return (self.type, self.bits) == ("float", 4)

    @property
    def is_k_quant(self) -> bool:
        return self.type == "k-quant"

    @property
    def any_group(self) -> bool:
        """Whether the group size is free, as it is for integer weights with float activations."""
        return self.type == "int" and self.activations is None

    @property
    def by_row(self) -> bool:
        """Whether the formats allow only one symmetric 8-bit scale for each row."""
        return not (self.any_group or self.is_fp4 or self.is_k_quant or self.group_size == "block")

    @model_validator(mode="after")
    def _storable(self) -> Self:
        if self.is_k_quant:
            self._require(
                "K-quants are weight-only, with 2 to 6 bits and groups and minimums of their own.",
                bits=[6, 5, 4, 3, 2],
                symmetric=[True],
                group_size=["auto"],
                activations=[None],
            )
        elif self.is_fp4:
            self._require(
                f"FP4 is symmetric and weight-only, in groups of {NVFP4_GROUP} (NVFP4) or "
                f"{MXFP4_GROUP} (MXFP4).",
                symmetric=[True],
                group_size=[NVFP4_GROUP, MXFP4_GROUP, "auto"],
                activations=[None],
            )
        elif self.group_size == "block":
            self._require(
                "Blocks are for symmetric FP8 weights, with no static activations.",
                type=["float"],
                bits=[8],
                symmetric=[True],
                activations=["dynamic", None],
            )
        elif self.by_row:
            self._require(
                "FP8 and quantized activations need symmetric 8-bit weights scaled by row.",
                bits=[8],
                symmetric=[True],
                group_size=["row", "auto"],
            )
        elif isinstance(self.group_size, int) and self.group_size % GROUP_MULTIPLE:
            raise mistake(_misfit(self.group_size), "group_size")
        return self

    def _require(self, cause: str, **needs: list[object]) -> None:
        for key, allowed in needs.items():
            if getattr(self, key) not in allowed:
                value = "null" if allowed[0] is None else str(allowed[0]).lower()
                raise mistake(f"{cause} Set {key}: {value}.", key)
