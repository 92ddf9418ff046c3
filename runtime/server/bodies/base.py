"""What all bodies share: their model, lists that fail fast, and the refusal of what we lack."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any, ClassVar, Self, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from quantkit.runtime.server.bodies import foreign
from quantkit.runtime.server.errors import ApiError

T = TypeVar("T")
Json = dict[str, Any]
Items = Annotated[list[T], Field(fail_fast=True)]  # or each of a million bad items makes an error
Unsupported = foreign.Unsupported


def at_most(keys: int) -> BeforeValidator:
    """For a dict. pydantic's own limit comes after it has made an error for each bad entry."""

    def check(given: object) -> object:
        if isinstance(given, dict) and len(given) > keys:
            raise ValueError(f"give at most {keys} entries, not {len(given)}")
        return given

    return BeforeValidator(check)


def refuse(name: str, fix: str = "Leave it out.") -> ApiError:
    message = f"quantkit does not implement {name}, and ignoring it would change the answer."
    return ApiError(400, f"{message} {fix}", param=name, code="unsupported_parameter")


class Fields(BaseModel):
    """An object of which we lack some fields.

    `unsupported` has each with the values that would change nothing, and null always passes. Any
    other unknown field is accepted, as clients attach many of their own, and is named by `ignored`.
    """

    model_config = ConfigDict(extra="allow")
    unsupported: ClassVar[Unsupported] = {}
    fixes: ClassVar[Mapping[str, str]] = {}  # where leaving the field out is not enough

    @model_validator(mode="after")
    def _refuse_unsupported(self) -> Self:
        for name, value in (self.model_extra or {}).items():
            if value is not None and value not in self.unsupported.get(name, (value,)):
                raise refuse(name, self.fixes[name]) if name in self.fixes else refuse(name)
        return self

    def ignored(self) -> Iterator[str]:
        for name, value in (self.model_extra or {}).items():
            if not (value is None or name in self.unsupported or name in foreign.HARMLESS):
                yield name
        for name, value in vars(self).items():
            if isinstance(value, Fields):
                yield from (f"{name}.{inner}" for inner in value.ignored())


class Body(Fields):
    model: str | None = None

    unsupported: ClassVar[Unsupported] = foreign.UNSUPPORTED

    @model_validator(mode="before")
    @classmethod
    def _use_our_names(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        given = dict(given)
        for name in foreign.UNLIMITED:
            if given.get(name) == -1:
                del given[name]
                given.setdefault(foreign.ALIASES.get(name, name), None)
        for alias, name in foreign.ALIASES.items():
            if given.get(alias) is None or not (
                name in cls.model_fields or name in cls.unsupported
            ):
                continue
            if given.get(name) not in (None, value := given.pop(alias)):
                message = f"{alias} is another name for {name}, and they differ. Give only one."
                raise ApiError(400, message, param=alias)
            given[name] = value
        return given

    @property
    def may_compile(self) -> bool:
        """Whether preparing it may compile a grammar, which can take seconds."""
        return False
