"""What all bodies share: their model, lists that fail fast, and the refusal of what we lack."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, model_validator

from quantkit.runtime.server.errors import ApiError

T = TypeVar("T")
Json = dict[str, Any]
Items = Annotated[list[T], Field(fail_fast=True)]  # or each of a million bad items makes an error
Unsupported = Mapping[str, tuple[object, ...]]


def refuse(name: str, fix: str = "Leave it out.") -> ApiError:
    message = f"quantkit does not implement {name}, and ignoring it would change the answer."
    return ApiError(400, f"{message} {fix}", param=name, code="unsupported_parameter")


class Fields(BaseModel):
    """An object of which we lack some fields.

    `unsupported` has each with the values that would change nothing, and null always passes. Any
    other unknown field is ignored, as clients attach many of their own.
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


class Body(Fields):
    model: str | None = None

    # What OpenAI, vLLM and llama.cpp offer. A body that declares one of these implements it.
    unsupported: ClassVar[Unsupported] = {
        "n": (1,),
        "tools": ([],),
        "functions": ([],),
        "tool_choice": ("none", "auto"),
        "function_call": ("none", "auto"),
        "modalities": (["text"],),
        "verbosity": ("medium",),
        "include_reasoning": (True,),
        "reasoning_format": ("auto", "deepseek"),
        "grammar_lazy": (False,),
        "suffix": ("",),
        "use_beam_search": (False,),
        "length_penalty": (1,),
        "min_tokens": (0,),
        "bad_words": ([],),
        "documents": ([],),
        "include_stop_str_in_output": (False,),
        "return_tokens_as_token_ids": (False,),
        "return_token_ids": (False,),
        "typical_p": (1,),
        **dict.fromkeys(("audio", "moderation", "reasoning_effort", "web_search_options"), ()),
        **dict.fromkeys(("structural_tag", "guided_whitespace_pattern"), ()),
        **dict.fromkeys(("allowed_token_ids", "logits_processors", "truncate_prompt_tokens"), ()),
        **dict.fromkeys(("chat_template", "prompt_embeds", "prompt_logprobs"), ()),
    }

    @property
    def may_compile(self) -> bool:
        """Whether preparing it may compile a grammar, which can take seconds."""
        return False
