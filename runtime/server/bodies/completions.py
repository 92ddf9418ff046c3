"""OpenAI's completions and chat completions, and vLLM's routes for tokens."""

from typing import Any

from pydantic import StrictInt, ValidationError, field_validator
from pydantic import ValidatorFunctionWrapHandler as Handler

from quantkit.runtime.chat.prompt import ChatOptions
from quantkit.runtime.engine import Engine, Prompt, check_length
from quantkit.runtime.params import SamplingParams
from quantkit.runtime.server.bodies.base import Body, Fields, Items, Json, refuse
from quantkit.runtime.server.bodies.generation import (
    ChatRequest,
    Conversation,
    EngineInputs,
    Generation,
)
from quantkit.runtime.server.bodies.lengths import bound_scores, check_prompt, tokenize
from quantkit.runtime.server.errors import ApiError

MAX_ANSWERS = 1024  # in one request: prompts times n
MAX_HELD_TOKENS = 20_000_000  # in one request, where each answer has a copy of its prompt


class _StreamOptions(Fields):
    include_usage: bool | None = None


class ChoicesBody(Generation):
    """A request for `n` choices."""

    n: int | None = None
    max_completion_tokens: int | None = None
    best_of: int | None = None
    echo: bool | None = None
    stream_options: _StreamOptions | None = None

    def params(self, logprobs: int | None, prompt_logprobs: int | None = None) -> SamplingParams:
        if self.best_of not in (None, self.n or 1):
            raise refuse("best_of")
        return self.sampling(
            n=self.n,
            max_tokens=self.max_completion_tokens,
            logprobs=logprobs,
            prompt_logprobs=prompt_logprobs,
        )


class CompletionBody(ChoicesBody):
    prompt: str | Items[StrictInt] | Items[str] | Items[Items[StrictInt]]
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

    def engine_inputs(self, engine: Engine) -> EngineInputs:
        params = self.params(self.logprobs, self.logprobs if self.echo else None)
        if (answers := len(self.prompts) * params.n) > MAX_ANSWERS:
            raise ApiError(
                400, f"Prompts times n is {answers}, and the limit is {MAX_ANSWERS}. Send fewer."
            )
        prompts = []
        for prompt in self.prompts:
            if isinstance(prompt, str):
                check_prompt(engine, prompt)
                prompt = engine.tokenizer.encode(prompt, self.add_special_tokens)
            check_length(len(prompt), params, engine.context)
            prompts.append(prompt)
        if (held := sum(map(len, prompts)) * params.n) > MAX_HELD_TOKENS:
            message = f"Prompt tokens times n is {held:,}, and the limit is {MAX_HELD_TOKENS:,}."
            raise ApiError(400, f"{message} Send fewer.")
        params = bound_scores(engine, [len(prompt) for prompt in prompts], params)
        return [(prompt, params) for prompt in prompts]


class ChatBody(ChoicesBody, Conversation):
    messages: Items[Json]
    tools: Items[Json] | None = None
    tool_choice: str | Json | None = None
    parallel_tool_calls: bool | None = None
    functions: Items[Json] | None = None  # the older form of tools, which allows one call
    function_call: str | Json | None = None
    include_reasoning: bool | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    add_special_tokens: bool | None = None

    @property
    def may_compile(self) -> bool:
        return bool(self.functions) or super().may_compile

    def chat_request(self) -> ChatRequest:
        for name in ("echo", "add_special_tokens"):
            if getattr(self, name):
                raise refuse(f"{name} in a chat")
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true.", param="top_logprobs")
        params = self.params((self.top_logprobs or 0) if self.logprobs else None)
        return ChatRequest(self.messages, self._options(), params)

    def _options(self) -> ChatOptions:
        tools, choice = self.tools, self.tool_choice
        if self.functions:
            if tools or choice not in (None, "auto"):
                message = "functions is the older form of tools. Give one or the other."
                raise ApiError(400, message, param="functions")
            tools = [{"type": "function", "function": each} for each in self.functions]
            choice = self.function_call
            if isinstance(choice, dict):
                choice = {"type": "function", "function": choice}
        elif self.function_call not in (None, "none", "auto"):
            message = "function_call needs functions. With tools, use tool_choice."
            raise ApiError(400, message, param="function_call")
        return ChatOptions(
            tools=tools,
            tool_choice=choice,
            parallel_tool_calls=self.parallel_tool_calls is not False and not self.functions,
            reasoning_effort=self.reasoning_effort,
            add_generation_prompt=self.add_generation_prompt,
            continue_final_message=self.continue_final_message,
            chat_template_kwargs=self.chat_template_kwargs,
        )


class TokenizeBody(ChatBody):
    messages: Items[Json] = []  # noqa: RUF012 (pydantic copies it)
    prompt: str | None = None
    add_special_tokens: bool = True

    def encode(self, engine: Engine) -> list[int]:
        if (self.prompt is None) == (not self.messages):
            raise ApiError(400, "Give either prompt or messages.")
        if self.prompt is None:
            request = ChatRequest(self.messages, self._options(), self.sampling())
            return request.encode(engine, must_fit=False).ids
        if self.tools or self.functions:
            raise ApiError(400, "Tools need messages, in place of prompt.", param="tools")
        return tokenize(engine, self.prompt, self.add_special_tokens)


class DetokenizeBody(Body):
    tokens: Items[StrictInt]
