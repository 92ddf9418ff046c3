"""The one reader of checkpoints: files, tensor names and layouts. It knows no architecture."""

import math
from collections.abc import Container, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

from torch import Tensor

from quantkit.errors import QuantkitError
from quantkit.formats import compressed, fp8, inventory, modelopt, mxfp4, qweight
from quantkit.formats.coding import HEAD, PLAIN, Coding, Format, Shape, StoredLayer, unsupported
from quantkit.formats.foreign import maker
from quantkit.formats.scaled_floats import ScaledFloats
from quantkit.formats.source import Source
from quantkit.formats.stack import Stack
from quantkit.formats.table import check_table, table_quantization
from quantkit.formats.tensors import TensorFiles
from quantkit.formats.weight import Scheme
from quantkit.phrases import name_some

# A quantized module has one of these.
CODES = ("qweight", "weight_packed", "weight_scale", "weight_scale_inv")
KV_SCALES = (".k_scale", ".v_scale", ".kv_scale", ".q_scale", ".prob_scale")
_OF_A_TABLE = ("weight", "weight_zero_point", *CODES)  # which a tied head may repeat


class Checkpoint:
    """It downloads and opens the weight files only when they are first needed.

    `table` names the token embedding, by which it tells whether the files use the `aliases`.
    `stacks` are the 3-D tensors that the files may have in place of one for each expert.
    `renames` are parts of names, each with another that single tensors may have in its place.
    The `optional` modules may be in float although the config says otherwise.
    `tables` are the modules that are embeddings, which the config may state to be packed.
    """

    has_family = True

    def __init__(
        self,
        source: Source,
        table: str,
        tied: bool,
        aliases: Mapping[str, str],
        stacks: Sequence[Stack],
        renames: Mapping[str, str],
        optional: Container[str],
        tables: Container[str] = (),
    ) -> None:
        self.source, self.aliases, self._table, self._tied = source, aliases, table, tied
        self.stacks, self._renames, self._optional = stacks, renames, optional
        stated = source.config.get("quantization_config") or {}
        self.quantization = self._read_format(stated)
        if isinstance(self.quantization, ScaledFloats):
            self._renames = {**renames, **self.quantization.renames}
            self.stacks = [*stacks, *self.quantization.scale_stacks(stacks)]
        self.tables, self._of_tables = tables, table_quantization(stated, self._config_names)
        # Whether no more exact model lies behind it. gpt-oss is published only in MXFP4.
        self.is_original = not stated or stated.get("quant_method") == mxfp4.METHOD
        self._codings: dict[str, Coding | None] = {}

    def _read_format(self, stated: Mapping[str, Any]) -> Format:
        if stated.get("quant_method") in qweight.METHODS:
            return qweight.Packing(stated)
        if stated.get("quant_method") == mxfp4.METHOD:
            return mxfp4.Mxfp4(stated, self.stacks)
        if modelopt.wrote(stated):
            return modelopt.ModelOpt(stated, self._config_names)
        if stated.get("quant_method") == fp8.METHOD:
            return fp8.Fp8(stated, self._config_names)
        return compressed.Quantization(stated, self._config_names)

    @cached_property
    def files(self) -> TensorFiles:
        return self.source.files

    @cached_property
    def _stacked(self) -> dict[str, tuple[Stack, int, int]]:
        """By name, each tensor that is stored within a stack, and its place there."""
        return {
            name: (stack, expert, part)
            for stack in reversed(self.stacks)  # of two that fit, the first wins
            if self._stored_shape(stack.name) == stack.shape
            for expert, names in enumerate(stack.members)
            for part, name in enumerate(names)
        }

    def alias(self, name: str) -> str:
        for usual, alias in self.aliases.items():
            if name.startswith(usual):
                return alias + name.removeprefix(usual)
        return name

    def _spellings(self, name: str) -> list[str]:
        """Itself, and then with each choice of the renames."""
        names = [name]
        for usual, other in self._renames.items():
            names += [each.replace(usual, other) for each in names if usual in each]
        return names

    def _config_names(self, module: str) -> list[str]:
        return [*self._spellings(module), *self._spellings(self.alias(module))]

    def entry_name(self, name: str) -> str:
        """As `stored_name`, with the files' renames. A patch needs it, to replace the tensor."""
        names = self._spellings(self.stored_name(name))
        return next((each for each in names if each in self.files.entries), names[0])

    def stored_name(self, name: str) -> str:
        """What all tools call a tensor or module. Files use aliases throughout, or not at all."""
        entries = self.files.entries
        table = self.alias(self._table)
        stored = self.alias(name) if table in entries or f"{table}_packed" in entries else name
        absent = stored not in entries and f"{stored}_packed" not in entries
        if name == self._table and self._tied and absent:
            return f"{HEAD}.weight"  # of a tied pair, some writers keep the other name
        return stored

    def is_stacked(self, name: str) -> bool:
        return name in self._stacked

    def holder(self, name: str) -> str:
        """The stored tensor that holds this one: itself, or a stack."""
        return self.entry_name(self._stacked[name][0].name if name in self._stacked else name)

    def as_stored(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Under the names to write. Float experts are stacked where the files or loaders do so."""
        rest, stacked = dict(tensors), {}
        for stack in self.stacks:
            first, names = stack.members[0][0], [name for each in stack.members for name in each]
            found = self._stacked.get(first)
            wanted = found[0] is stack if found else stack.required
            coded = any(f"{name.rpartition('.')[0]}.weight_scale" in rest for name in names)
            if wanted and not coded and all(name in rest for name in names):
                stacked[stack.name] = stack.join({name: rest.pop(name) for name in names})
        return {self.stored_name(name): tensor for name, tensor in (rest | stacked).items()}

    def shape(self, name: str) -> Shape | None:
        if name in self._stacked:
            return self._stacked[name][0].member_shape
        return self._stored_shape(name)

    def _stored_shape(self, name: str) -> Shape | None:
        entry = self.files.entries.get(self.entry_name(name))
        return entry.shape if entry else None

    def tensor(self, name: str) -> Tensor:
        """As stored, and mapped from its file."""
        stored = self.files.read(self.holder(name))
        if name not in self._stacked:
            return stored
        stack, expert, part = self._stacked[name]
        return stack.take(stored, expert, part)

    def _format(self, module: str) -> Format:
        return self._of_tables if module in self.tables else self.quantization

    def stated_scheme(self, module: str) -> Scheme | None:
        """Of a linear layer or a table, as far as the config alone tells."""
        return self._format(module).scheme(module)

    def coding(self, module: str, outputs: int, inputs: int) -> Coding | None:
        """How a linear layer or a table is stored, if it is quantized."""
        if module not in self._codings:
            layer = StoredLayer(
                module,
                outputs,
                inputs,
                shape=lambda key: self.shape(f"{module}.{key}"),
                read=lambda key: self.tensor(f"{module}.{key}"),
            )
            coding = self._format(module).coding(layer)
            coding = None if coding and self._left_in_float(module) else coding
            if coding and module in self.tables:
                check_table(module, coding)
            self._codings[module] = coding
        return self._codings[module]

    def _left_in_float(self, module: str) -> bool:
        if module not in self._optional or self.shape(f"{module}.weight_scale") is not None:
            return False
        entry = self.files.entries.get(self.holder(f"{module}.weight"))
        return entry is not None and entry.dtype in PLAIN

    def scale(self, name: str) -> float:
        """A calibrated scale, of activations or of a KV cache."""
        if self.shape(name) is None:
            raise self.bad_scale(name, "is missing")
        if not (stored := self.tensor(name)).is_floating_point() or not stored.numel():
            raise self.bad_scale(name, f"is a {stored.dtype} of the shape {list(stored.shape)}")
        scale = stored.float().max().item()
        if not 0 < scale < math.inf:
            raise self.bad_scale(name, f"is {scale}")
        return scale

    def bad_scale(self, name: str, fault: str) -> QuantkitError:
        return QuantkitError(
            f"The scale {name} in {self.source.name} {fault}. Quantize the float model again."
        )

    def require(self, shapes: Iterable[tuple[str, Shape]], idle: Sequence[str] = ()) -> None:
        """Refuse files that disagree with the config, and warn of those that may.

        `shapes` are of all the tensors that the model reads. It is known not to read the `idle`.
        """
        self._check_stacks()
        if isinstance(self.quantization, ScaledFloats):
            self.quantization.look_for_kv_scales(self.files.entries)
        wanted = dict(shapes)
        holders = {name: self.holders(name) for name in wanted}
        dtypes = {
            x: kinds for name in wanted if (kinds := self._dtypes(name)) for x in holders[name]
        }
        inventory.check_dtypes(self.source, dtypes)
        self._require_shapes(wanted.items())
        if self._tied:
            self._check_tied()
        used = {each for stored in holders.values() for each in stored}
        unused = self._unused({*used, *map(self.entry_name, idle)})
        inventory.check_unused(self.source, used, unused, knows_layers=self.has_family)
        for note in self.quantization.notes:
            self.source.warn(note)
        self.source.checksums.compare(self.files.entries, self.source.config)
        if not self.source.checksums:
            inventory.note_odd_floats(self.source, self._floats_by_role(holders))

    def holders(self, name: str) -> list[str]:
        """The stored tensors that one of the model's is made from."""
        return [stored] if (stored := self.holder(name)) in self.files.entries else []

    def _dtypes(self, name: str) -> Sequence[str] | None:
        """None if any will do."""
        module, _, key = name.rpartition(".")
        coding = self._codings.get(module)
        return coding.dtypes.get(key) if coding and key in coding.shapes else PLAIN

    def _floats_by_role(self, holders: Mapping[str, Sequence[str]]) -> Iterable[set[str]]:
        """Tensors that tools write in one dtype: plain weights, and each part of coded layers."""
        roles: dict[str, set[str]] = {}
        for name, stored in holders.items():
            module, _, key = name.rpartition(".")
            if stored and "F16" in (self._dtypes(name) or ()):
                roles.setdefault(key if self._codings.get(module) else "", set()).update(stored)
        return roles.values()

    def _unused(self, used: Container[str]) -> list[str]:
        """The stored tensors that are not `used`, but for those that are known to be of no use."""
        codings = ((module, coding) for module, coding in self._codings.items() if coding)
        idle = [f"{module}.{key}" for module, coding in codings for key in coding.idle]
        idle += [f"{HEAD}.{key}" for key in (*_OF_A_TABLE, "weight_shape") if self._tied]
        known = {self.entry_name(name) for name in idle}
        scales = KV_SCALES if self.quantization.kv_scales else ()
        return [
            x for x in self.files.entries if not (x in used or x in known or x.endswith(scales))
        ]

    def _require_shapes(self, shapes: Iterable[tuple[str, Shape]]) -> None:
        missing = []
        unread = (s for s in self.stacks if s.members[0][0] not in self._stacked)
        misshapen = [(s.name, s.shape) for s in unread if self._stored_shape(s.name)]
        for name, shape in (*misshapen, *shapes):
            if (stored := self.shape(name)) is None:
                missing.append(name)
            elif stored != shape and not math.prod(stored) == math.prod(shape) == 1:
                raise QuantkitError(
                    f"{name} in {self.source.name} has the shape {list(stored)}, but "
                    f"config.json calls for {list(shape)}. Use the config saved with these weights."
                )
        if missing:
            found = maker(self.files.entries) if self.is_original else None
            fix = f"It has the tensors of {found}, and no settings for them. " if found else ""
            raise QuantkitError(
                f"{self.source.name} lacks {name_some(self._as_expected(missing))}, which its "
                f"config.json calls for. {fix}Copy, download or quantize the model again."
            )

    def _check_stacks(self) -> None:
        readable = {stack.name for stack in self.stacks}
        for stack in self.stacks:
            for suffix in ("_scale", ".weight_scale", "_scale_inv", "_weight_scale"):
                if (name := stack.name + suffix) not in readable and self.shape(name) is not None:
                    raise unsupported(f"experts that are quantized as one 3-D tensor ({name})")

    def _as_expected(self, missing: Sequence[str]) -> list[str]:
        """A stack that loaders require goes by its own name, if all its members are missing."""
        names = dict.fromkeys(missing)
        for stack in self.stacks:
            members = [name for each in stack.members for name in each]
            if stack.required and all(name in names for name in members):
                for name in members:
                    del names[name]
                names[stack.name] = None
        return list(names)

    def _check_tied(self) -> None:
        """transformers unties a head that is stored with other values, whatever the config says."""
        files, head = self.files, self.stored_name(f"{HEAD}.weight")

        def differs(key: str) -> bool:
            ours, theirs = self._table.removesuffix("weight") + key, head.replace("weight", key)
            if theirs not in files.entries or theirs == self.stored_name(ours):
                return False
            return self.shape(ours) is None or not files.read(theirs).equal(self.tensor(ours))

        if any(map(differs, _OF_A_TABLE)):
            raise QuantkitError(
                f"{self.source.name} stores a {head} that differs from its embedding, but its "
                "config.json ties them. Set tie_word_embeddings to false there."
            )
