"""What every generating route takes, and the one request that every chat API becomes."""

from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import Annotated, Any

from pydantic import BaseModel, Field

from quantkit.runtime.chat.effort import Effort
from quantkit.runtime.chat.prompt import ChatOptions
from quantkit.runtime.engine import Engine, Prompt, check_length
from quantkit.runtime.params import SamplingParams
from quantkit.runtime.reply import EncodedPrompt
from quantkit.runtime.server.bodies.base import Body, Items, Json, at_most, refuse
from quantkit.runtime.server.bodies.constraints import Constraints
from quantkit.runtime.server.bodies.lengths import bound_scores, check_chat

MAX_LISTED_IDS = 1024  # in logit_bias or stop_token_ids, which every answer keeps a copy of

EngineInputs = list[tuple[Prompt | EncodedPrompt, SamplingParams]]


class _Sampling(BaseModel):
    """The fields that `SamplingParams` has under the same names."""

    max_tokens: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: Annotated[dict[int, float], at_most(MAX_LISTED_IDS)] | None = None
    seed: int | None = None
    stop: str | Items[str] | None = None
    stop_token_ids: Items[int] | None = Field(None, max_length=MAX_LISTED_IDS)
    ignore_eos: bool | None = None
    priority: int | None = None
    skip_special_tokens: bool | None = None
    thinking_token_budget: int | None = None
    cache_salt: str | None = None


class Generation(Body, _Sampling, Constraints):
    stream: bool | None = None
    repeat_last_n: int | None = None  # llama.cpp's window for penalties, where -1 is everything

    @property
    def may_compile(self) -> bool:
        return self.constraint() is not None

    def sampling(self, **own: Any) -> SamplingParams:
        """`own` are the settings that this API has other names for. None leaves one as it is."""
        penalised = (
            self.repetition_penalty not in (None, 1)
            or self.presence_penalty
            or self.frequency_penalty
        )
        if penalised and self.repeat_last_n not in (None, -1):
            raise refuse("repeat_last_n", "Leave it out, and penalties count every token.")
        shared = [(name, getattr(self, name)) for name in _Sampling.model_fields]
        given = {name: value for name, value in (*shared, *own.items()) if value is not None}
        # The endpoint takes the adapter out again, if `model` names none.
        return SamplingParams(structured_outputs=self.constraint(), adapter=self.model, **given)

    @abstractmethod
    def engine_inputs(self, engine: Engine) -> EngineInputs: ...


@dataclass(frozen=True)
class ChatRequest:
    messages: list[Json]  # as in chat completions
    options: ChatOptions
    params: SamplingParams

    def encode(self, engine: Engine, *, must_fit: bool) -> EncodedPrompt:
        options = self.options
        schema = self.params.structured_outputs if options.tools else None  # which is then shown
        others = [options.tools, options.chat_template_kwargs, schema]
        check_text = check_chat(engine, self.messages, others, must_fit)
        options = replace(options, check_text=check_text)
        return engine.chat.encode(self.messages, options, self.params)


class Conversation(Generation):
    tools: Items[Any] | None = None  # each API has its own shape
    reasoning_effort: Effort | None = None
    chat_template_kwargs: Json | None = None

    @property
    def may_compile(self) -> bool:
        return bool(self.tools) or super().may_compile

    @abstractmethod
    def chat_request(self) -> ChatRequest: ...

    def engine_inputs(self, engine: Engine) -> EngineInputs:
        request = self.chat_request()
        prompt = request.encode(engine, must_fit=True)
        check_length(len(prompt.ids), request.params, engine.context)
        return [(prompt, bound_scores(engine, [len(prompt.ids)], request.params))]
