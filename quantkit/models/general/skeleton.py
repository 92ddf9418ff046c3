"""A transformers model that holds no weights, and runs on those that a `Supply` gives it."""

import copy
import re
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from quantkit.errors import QuantkitError
from quantkit.models.general.config import quietly
from quantkit.models.general.supply import SUPPLY, Placeholder, Supply
from quantkit.models.layers import Projection
from quantkit.phrases import first_line

_MOST_INITIAL = 1 << 24  # values, in a stored tensor that is initialised too


class Stop(BaseException):
    """Ends a forward pass early. It is no `Exception`, so that a model's code cannot catch it."""


class ForwardError(QuantkitError):
    """The model's code in transformers raised an error."""


def _is_plain_linear(module: nn.Module) -> bool:
    """A subclass is tried on a small weight, since it may be a router or a grouped product."""
    if not isinstance(module, nn.Linear) or type(module).forward is nn.Linear.forward:
        return isinstance(module, nn.Linear)
    weight, x = torch.arange(24.0).view(3, 8).sin(), torch.arange(16.0).view(1, 2, 8).cos()
    bias = None if module.bias is None else torch.arange(3.0)
    small = copy.copy(module)
    vars(small)["_parameters"] = {"weight": weight, "bias": bias}
    try:
        y = small(x)
        return y.shape == (1, 2, 3) and torch.allclose(y, nn.functional.linear(x, weight, bias))
    except Exception:
        return False


def _build(kind: Any, config: Any) -> Any:
    text = config.get_text_config()
    if kind.config_class is type(text):  # as AutoModelForCausalLM does
        config = text
    # torch's fused attention has no soft cap, and transformers then leaves that out.
    capped = any("softcap" in key and "final" not in key and x for key, x in vars(text).items())
    options = {"attn_implementation": "eager" if capped else None, "dtype": torch.float32}
    config = copy.deepcopy(config)
    if hasattr(config, "rescale_every"):  # RWKV divides its own weights, so that float16 will do
        config.rescale_every = 0
    with torch.device("meta"):
        return kind._from_config(config, experts_implementation="eager", **options)


class Skeleton:
    """`kind` is a class of transformers. One forward pass runs at a time."""

    def __init__(self, kind: Any, config: Any) -> None:
        with quietly():
            self.module = module = _build(kind, config).eval()
            self.shapes: dict[str, Tensor] = module.state_dict(keep_vars=True)  # on the meta device
            by_tensor: dict[int, list[str]] = {}
            for name, tensor in self.shapes.items():
                by_tensor.setdefault(id(tensor), []).append(name)
            # By name, all the names of a tensor that has several.
            self.tied = {name: each for each in by_tensor.values() if each[1:] for name in each}
            optional = self._optional()
            # What `_init_weights` makes of those, and of stored buffers, such as causal masks.
            self.initial = self._initialise(optional)
            self.defaults = {name: x for name, x in self.initial.items() if name in optional}
        self.modules: dict[str, nn.Module] = dict(module.named_modules())
        self.linears = {
            name: Projection(
                name, each.weight.shape[1], each.weight.shape[0], each.bias is not None
            )
            for name, each in module.named_modules()
            if _is_plain_linear(each)
        }
        for name, projection in self.linears.items():
            self.replace_forward(name, partial(_linear, projection))
        self._dynamic_ropes: list[Any] = [
            each for each in self.modules.values() if getattr(each, "rope_type", None) == "dynamic"
        ]
        self.device = torch.device("meta")
        self.place(torch.device("cpu"))

    def _optional(self) -> set[str]:
        """The tensors that files may leave out."""
        patterns = [*(self.module._keys_to_ignore_on_load_missing or ())]
        patterns += map(re.escape, self.module._keys_to_ignore_on_save or ())
        return {name for name in self.shapes if any(re.search(x, name) for x in patterns)}

    def _initialise(self, optional: set[str]) -> dict[str, Tensor]:
        """Compute what files do not hold, such as RoPE's frequencies, as loading would."""
        module = self.module
        made = {
            name: torch.zeros_like(tensor, device="cpu")
            for name, tensor in self.shapes.items()
            if (name in optional or not isinstance(tensor, nn.Parameter))
            and name not in self.tied
            and tensor.numel() < _MOST_INITIAL
        }
        for name, tensor in self.shapes.items():
            vars(tensor)["_is_hf_initialized"] = name not in made
        for name, tensor in made.items():
            self._set(name, tensor)
        for name, buffer in self._derived():
            self._set(name, torch.zeros_like(buffer, device="cpu"))
        with torch.random.fork_rng([]):
            torch.manual_seed(0)
            module.initialize_weights()
        return {name: tensor for name, tensor in module.state_dict().items() if name in made}

    def initialises_without(self, linears: Iterable[str]) -> bool:
        """Whether loading gets through `_init_weights` when these have codes, and so no weight."""
        with quietly():
            module = _build(type(self.module), self.module.config)
            for tensor in module.parameters():
                vars(tensor)["_is_hf_initialized"] = True
            for name in linears:
                del module.get_submodule(name).weight
            try:
                module.initialize_weights()
            except (AttributeError, TypeError):
                return False
        return True

    def _derived(self) -> list[tuple[str, Tensor]]:
        buffers = self.module.named_buffers(remove_duplicate=False)
        return [(name, buffer) for name, buffer in buffers if name not in self.shapes]

    def _set(self, name: str, tensor: Tensor) -> None:
        path, _, key = name.rpartition(".")
        owner = self.module.get_submodule(path)
        (owner._buffers if key in owner._buffers else owner._parameters)[key] = tensor

    def place(self, device: torch.device) -> None:
        if device != self.device:
            for name, buffer in self._derived():
                self._set(name, buffer.to(device))
            for name, tensor in self.shapes.items():
                self._set(name, Placeholder.of(name, tensor, device))
            self.device = device

    def replace_forward(self, name: str, forward: Callable[..., Any]) -> None:
        vars(self.modules[name])["forward"] = forward

    def intercept(self, layers: Iterable[str], body: str) -> None:
        """Send the calls of these modules through the supply from now on."""
        for name in layers:
            self.replace_forward(name, partial(_layer, name, self.modules[name].forward))
        if body:
            self.replace_forward(body, partial(_body, self.modules[body].forward))

    def within(
        self, supply: Supply, function: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Any:
        """Run any of the model's code on the weights of `supply`."""
        token = SUPPLY.set(supply)
        try:
            return function(*args, **kwargs)
        finally:
            SUPPLY.reset(token)

    def call(self, supply: Supply, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """As `within`, with errors for users. None if the supply stopped it."""
        try:
            with quietly():
                return self.within(supply, function, *args, **kwargs)
        except Stop:
            return None
        except (QuantkitError, OSError, MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:  # its code may raise anything
            raise ForwardError(
                f"{type(self.module).__name__} fails in transformers when it is given text alone "
                f"({type(error).__name__}: {first_line(error)}). Check config.json, or try another "
                "version of transformers."
            ) from error

    def run(self, supply: Supply, tokens: Tensor, **options: Any) -> Any:
        """The whole model on [rows, length], by default with no cache."""
        for rope in self._dynamic_ropes:  # which would keep the frequencies of a longer sequence
            rope.inv_freq = rope.original_inv_freq
            rope.max_seq_len_cached = rope.original_max_seq_len
        options = {"use_cache": False, "return_dict": True} | options
        return self.call(supply, self.module, input_ids=tokens.to(self.device), **options)


def _linear(projection: Projection, *args: Tensor, **kwargs: Tensor) -> Tensor:
    [x] = *args, *kwargs.values()
    return SUPPLY.get().linear(x, projection)


def _layer(name: str, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return SUPPLY.get().layer(name, forward, *args, **kwargs)


def _body(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return SUPPLY.get().body(forward, *args, **kwargs)
