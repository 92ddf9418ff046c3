"""The many ways to ask for constrained output, each turned into `structured_outputs`."""

from typing import ClassVar, Literal, Self

from pydantic import BaseModel, Field, model_validator

from quantkit.runtime.grammar.rules import KINDS
from quantkit.runtime.server.bodies.base import Fields, Items, Json, Unsupported
from quantkit.runtime.server.errors import ApiError

Schema = Json | bool | str  # vLLM also takes one as text
Asked = dict[str, Json | None]  # for each field that could constrain the answer, how it does


class _NamedSchema(Fields):
    name: str | None = None
    description: str | None = None
    strict: bool | None = None  # a schema is enforced either way
    schema_: Schema | None = Field(None, alias="schema")

    @model_validator(mode="after")
    def _is_not_the_schema_itself(self) -> Self:
        if self.schema_ is None and self.model_extra:
            raise ValueError('put the schema under "schema", beside its "name"')
        return self


class Format(BaseModel):
    """Chat completions nest the schema in `json_schema`. The other APIs and llama.cpp do not."""

    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    description: str | None = None
    strict: bool | None = None
    schema_: Schema | None = Field(None, alias="schema")
    json_schema: _NamedSchema | None = None

    @model_validator(mode="after")
    def _schema_suits_type(self) -> Self:
        schemas = (self.schema_ is not None) + (self.json_schema is not None)
        if schemas not in {"text": (0,), "json_object": (0, 1), "json_schema": (1,)}[self.type]:
            raise ValueError('give the type "json_schema" exactly one schema, and "text" none')
        return self

    @property
    def constraint(self) -> Json | None:
        schema = self.json_schema.schema_ if self.json_schema else self.schema_
        if schema is not None:
            return {"json": schema}
        return None if self.type == "text" else {"json_object": True}


class _StructuredOutputs(Fields):
    """vLLM's, whose own clients send every field."""

    json_: Schema | None = Field(None, alias="json")
    json_object: bool | None = None
    regex: str | None = None
    choice: Items[str] | None = None
    grammar: str | None = None
    # These ask for what quantkit does anyway.
    disable_fallback: bool | None = None
    disable_any_whitespace: bool | None = None

    unsupported: ClassVar[Unsupported] = {"disable_additional_properties": (False,)}

    @model_validator(mode="after")
    def _has_no_other_kind(self) -> Self:
        for name, value in (self.model_extra or {}).items():
            if not (value is None or name in self.unsupported or name.startswith("_backend")):
                raise ValueError(f"quantkit lacks {name:.40}. Use one of {', '.join(KINDS)}")
        return self

    @property
    def asked(self) -> Asked:
        values = self.json_, self.json_object or None, self.regex, self.choice, self.grammar
        return {
            f"structured_outputs.{kind}": {kind: value}
            for kind, value in zip(KINDS, values, strict=True)
            if value is not None
        }


class Constraints(BaseModel):
    response_format: Format | None = None
    structured_outputs: _StructuredOutputs | None = None
    # vLLM's older names.
    guided_json: Schema | None = None
    guided_regex: str | None = None
    guided_choice: Items[str] | None = None
    guided_grammar: str | None = None
    # llama.cpp's.
    json_schema: Schema | None = None
    grammar: str | None = None

    def formats(self) -> dict[str, Format | None]:
        """By the name of its field. Each API adds its own."""
        return {"response_format": self.response_format}

    def constraint(self) -> Json | None:
        asked: Asked = {name: each.constraint for name, each in self.formats().items() if each}
        if self.structured_outputs:
            asked |= self.structured_outputs.asked
        for name, kind, value in (
            ("guided_json", "json", self.guided_json),
            ("guided_regex", "regex", self.guided_regex),
            ("guided_choice", "choice", self.guided_choice),
            ("guided_grammar", "grammar", self.guided_grammar),
            ("json_schema", "json", self.json_schema),
            ("grammar", "grammar", self.grammar or None),  # llama.cpp's default is empty
        ):
            asked[name] = None if value is None else {kind: value}
        given = [name for name, each in asked.items() if each]
        if len(given) > 1:
            message = f"{' and '.join(given)} each constrain the answer. Give only one."
            raise ApiError(400, message, param=given[1])
        return asked[given[0]] if given else None
