"""The bodies of requests. Types are checked here, and ranges by `SamplingParams`."""

from typing import Any, Self

from pydantic import BaseModel, ConfigDict, Field, StrictInt, ValidationError, field_validator
from pydantic import ValidatorFunctionWrapHandler as Handler

from quantkit.runtime.chat.prompt import ChatOptions
from quantkit.runtime.engine import Engine, Prompt
from quantkit.runtime.params import SamplingParams
from quantkit.runtime.reply import EncodedPrompt
from quantkit.runtime.server.errors import ApiError

MAX_ANSWERS = 1024  # in one request: prompts times n
MAX_PROMPT_SCORES = 2_000_000  # in one request, where they all wait in memory
MAX_LISTED_IDS = 1024  # in logit_bias or stop_token_ids, which every answer keeps a copy of

# What OpenAI and vLLM offer and we do not, each with the values that would change nothing.
# Null always passes. Any other unknown field is ignored, as clients attach many of their own.
_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "tools": ([],),
    "functions": ([],),
    "tool_choice": ("none", "auto"),
    "function_call": ("none", "auto"),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
    "suffix": ("",),
    "use_beam_search": (False,),
    "length_penalty": (1,),
    "min_tokens": (0,),
    "bad_words": ([],),
    "documents": ([],),
    "include_stop_str_in_output": (False,),
    "skip_special_tokens": (True,),
    "return_tokens_as_token_ids": (False,),
    "return_token_ids": (False,),
    "typical_p": (1,),
    **dict.fromkeys(("audio", "reasoning_effort", "verbosity", "web_search_options"), ()),
    **dict.fromkeys(("guided_json", "guided_regex", "guided_choice", "guided_grammar"), ()),
    **dict.fromkeys(("structured_outputs", "structural_tag", "grammar", "json_schema"), ()),
    **dict.fromkeys(("allowed_token_ids", "logits_processors", "truncate_prompt_tokens"), ()),
    **dict.fromkeys(("chat_template", "prompt_embeds", "prompt_logprobs"), ()),
}


def _refuse(name: str) -> ApiError:
    message = f"quantkit does not implement {name}, and ignoring it would change the answer."
    return ApiError(400, f"{message} Leave it out.", param=name, code="unsupported_parameter")


class Body(BaseModel):
    model_config = ConfigDict(extra="allow")
    model: str | None = None

    @classmethod
    def parse(cls, raw: bytes) -> Self:
        body = cls.model_validate_json(raw)
        for name, value in (body.model_extra or {}).items():
            if value is not None and value not in _UNSUPPORTED.get(name, (value,)):
                raise _refuse(name)
        return body


class _StreamOptions(BaseModel):
    include_usage: bool | None = None


class _Sampling(BaseModel):
    """The fields that `SamplingParams` has under the same names."""

    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: dict[int, float] | None = Field(None, max_length=MAX_LISTED_IDS)
    seed: int | None = None
    n: int | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = Field(None, max_length=MAX_LISTED_IDS)
    ignore_eos: bool | None = None
    priority: int | None = None


class Generation(Body, _Sampling):
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    best_of: int | None = None
    echo: bool | None = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None

    def params(self, logprobs: int | None, prompt_logprobs: int | None = None) -> SamplingParams:
        if self.best_of not in (None, self.n or 1):
            raise _refuse("best_of")
        given = {name: getattr(self, name) for name in _Sampling.model_fields}
        newer = self.max_completion_tokens
        return SamplingParams(
            max_tokens=self.max_tokens if newer is None else newer,
            logprobs=logprobs,
            prompt_logprobs=prompt_logprobs,
            **{name: value for name, value in given.items() if value is not None},
        )


class CompletionBody(Generation):
    prompt: str | list[StrictInt] | list[str] | list[list[StrictInt]]
    max_tokens: int | None = 16  # OpenAI's default
    logprobs: int | None = None
    add_special_tokens: bool = True

    @field_validator("prompt", mode="wrap")
    @classmethod
    def _one_message(cls, value: object, handler: Handler) -> object:
        try:
            return handler(value)
        except ValidationError:
            raise ValueError("give text, a list of token ids, or a list of either") from None

    @property
    def prompts(self) -> list[Prompt]:
        prompt: Any = self.prompt
        single = isinstance(prompt, str) or not prompt or isinstance(prompt[0], int)
        return [prompt] if single else list(prompt)

    def engine_inputs(self, engine: Engine) -> list[tuple[Prompt | EncodedPrompt, SamplingParams]]:
        params = self.params(self.logprobs, self.logprobs if self.echo else None)
        if (answers := len(self.prompts) * params.n) > MAX_ANSWERS:
            raise ApiError(
                400, f"Prompts times n is {answers}, and the limit is {MAX_ANSWERS}. Send fewer."
            )
        special, tokenizer = self.add_special_tokens, engine.tokenizer
        prompts = [tokenizer.encode(p, special) if isinstance(p, str) else p for p in self.prompts]
        listed = 0 if params.prompt_logprobs is None else params.prompt_logprobs + 1
        if (scores := sum(map(len, prompts)) * params.n * listed) > MAX_PROMPT_SCORES:
            raise ApiError(
                400,
                f"Prompt tokens times n times (logprobs + 1) is {scores:,}, and the limit with "
                f"echo is {MAX_PROMPT_SCORES:,}. Send fewer prompts, or lower logprobs.",
            )
        return [(prompt, params) for prompt in prompts]


class _Conversation(BaseModel):
    messages: list[dict[str, Any]]
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] | None = None

    def encode_chat(self, engine: Engine) -> EncodedPrompt:
        options = ChatOptions(
            add_generation_prompt=self.add_generation_prompt,
            continue_final_message=self.continue_final_message,
            chat_template_kwargs=self.chat_template_kwargs,
        )
        return engine.chat.encode(self.messages, options)


class ChatBody(Generation, _Conversation):
    logprobs: bool | None = None
    top_logprobs: int | None = None
    add_special_tokens: bool | None = None

    def engine_inputs(self, engine: Engine) -> list[tuple[Prompt | EncodedPrompt, SamplingParams]]:
        for name in ("echo", "add_special_tokens"):
            if getattr(self, name):
                raise _refuse(f"{name} in a chat")
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true.", param="top_logprobs")
        params = self.params((self.top_logprobs or 0) if self.logprobs else None)
        return [(self.encode_chat(engine), params)]


class TokenizeBody(Body, _Conversation):
    messages: list[dict[str, Any]] = []
    prompt: str | None = None
    add_special_tokens: bool = True

    def encode(self, engine: Engine) -> list[int]:
        if (self.prompt is None) == (not self.messages):
            raise ApiError(400, "Give either prompt or messages.")
        if self.prompt is None:
            return self.encode_chat(engine).ids
        return engine.tokenizer.encode(self.prompt, self.add_special_tokens)


class DetokenizeBody(Body):
    tokens: list[StrictInt]
