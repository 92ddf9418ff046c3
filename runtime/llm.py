"""The engine as a Python object."""

from collections.abc import Generator, Mapping, Sequence
from numbers import Integral
from pathlib import Path
from typing import Any, Self, TypeVar, cast

from quantkit.errors import QuantkitError
from quantkit.models.messages import Message
from quantkit.runtime.chat.prompt import ChatOptions
from quantkit.runtime.engine import Prompt
from quantkit.runtime.params import Completion, SamplingParams
from quantkit.runtime.reply import EncodedPrompt
from quantkit.runtime.startup import EngineConfig
from quantkit.runtime.sync_engine import SyncEngine

T = TypeVar("T")


class LLM:
    """A model loaded on quantkit's runtime. `model` is a folder or a name on the Hugging Face Hub.

    The options are those of the command line. Threads may share one LLM, and their requests are
    batched together. `tp` and `pp` start more processes. Under torchrun they use its ranks, and
    only rank 0 returns from here: the others work for it until it closes, and then exit.

    `adapter` is a folder, which every request then runs with, or a dict from names to folders,
    among which `SamplingParams.adapter` chooses.
    """

    def __init__(
        self,
        model: str | Path,
        *,
        revision: str | None = None,
        device: str = "auto",
        threads: int | None = None,
        kv_cache: str = "auto",
        kv_memory: int | str | None = None,
        max_model_len: int | None = None,
        max_requests: int | None = None,
        speculate: str | Path | None = None,
        adapter: str | Path | Mapping[str, str | Path] | None = None,
        tp: int = 1,
        pp: int = 1,
        sp: bool = False,
    ) -> None:
        config = EngineConfig(
            model,
            revision=revision,
            device=device,
            threads=threads,
            kv_cache=kv_cache,
            kv_memory=kv_memory,
            max_model_len=max_model_len,
            max_requests=max_requests,
            speculate=speculate,
            adapter=adapter,
            tp=tp,
            pp=pp,
            sp=sp,
        )
        self._sync = SyncEngine(config.start())

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        params: SamplingParams | Sequence[SamplingParams] | None = None,
    ) -> list[Completion]:
        """Continue a prompt, or several in one batch. A prompt is text or a list of token ids.

        `params` is one for all, or one for each. Answers come in order, `n` for each prompt.
        """
        if hasattr(prompts, "tolist"):  # ids in a tensor or an array
            prompts = prompts.tolist()
        single = isinstance(prompts, str) or (len(prompts) > 0 and isinstance(prompts[0], Integral))
        listed = cast(Sequence[Prompt], [prompts] if single else prompts)
        return self._answer(_with_params(listed, params))

    def chat(
        self,
        messages: Sequence[Message] | Sequence[Sequence[Message]],
        params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] | None = None,
        parallel_tool_calls: bool = True,
        reasoning_effort: str | None = None,
    ) -> list[Completion]:
        """Answer a conversation, or several in one batch, as `generate` does prompts.

        Messages, `tools` and `tool_choice` are written as for OpenAI's chat completions.
        """
        if isinstance(messages, str | Mapping):
            raise QuantkitError('Give a list of messages: [{"role": "user", "content": "Hello"}].')
        several = len(messages) > 0 and isinstance(messages[0], list | tuple)
        chats = cast(Sequence[Sequence[Message]], messages if several else [messages])
        options = ChatOptions(
            tools=tools,
            tool_choice=tool_choice,
            parallel_tool_calls=parallel_tool_calls,
            reasoning_effort=reasoning_effort,
            chat_template_kwargs=chat_template_kwargs,
        )
        encode = self._sync.engine.chat.encode
        return self._answer(
            [(encode(chat, options, each), each) for chat, each in _with_params(chats, params)]
        )

    def stream(
        self,
        prompt: Prompt | Sequence[Message],
        params: SamplingParams | None = None,
        *,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] | None = None,
        parallel_tool_calls: bool = True,
        reasoning_effort: str | None = None,
    ) -> Generator[Completion, None, None]:
        """The answer to one prompt or conversation, a piece for each token."""
        options = ChatOptions(
            tools=tools,
            tool_choice=tool_choice,
            parallel_tool_calls=parallel_tool_calls,
            reasoning_effort=reasoning_effort,
            chat_template_kwargs=chat_template_kwargs,
        )
        engine = self._sync.engine
        given: Prompt | EncodedPrompt = cast(Prompt, prompt)
        if len(prompt) > 0 and isinstance(prompt[0], Mapping):
            given = engine.chat.encode(cast(Sequence[Message], prompt), options, params)
        elif tools or tool_choice or reasoning_effort:
            raise QuantkitError("tools and reasoning_effort need a chat. Give a list of messages.")
        request = engine.make_request([(given, params or SamplingParams())], stream=True)
        return self._sync.generate(request)

    def close(self) -> None:
        """Free the weights and the KV pool, and end any other ranks."""
        self._sync.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _answer(
        self, prompts: Sequence[tuple[Prompt | EncodedPrompt, SamplingParams]]
    ) -> list[Completion]:
        request = self._sync.engine.make_request(prompts)
        return sorted(self._sync.generate(request), key=lambda answer: answer.index)


def _with_params(
    prompts: Sequence[T], params: SamplingParams | Sequence[SamplingParams] | None
) -> list[tuple[T, SamplingParams]]:
    if params is None or isinstance(params, SamplingParams):
        params = [params or SamplingParams()] * len(prompts)
    if not all(isinstance(each, SamplingParams) for each in params):
        raise QuantkitError("params must be a SamplingParams, or a list of them.")
    if len(params) != len(prompts):
        raise QuantkitError(
            f"There are {len(prompts)} prompts and {len(params)} SamplingParams. "
            "Give one for all, or one for each."
        )
    return list(zip(prompts, params, strict=True))
