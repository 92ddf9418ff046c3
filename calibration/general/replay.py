"""Reaching any layer of a transformers model without running those before it.

Layers take masks, positions, per-layer inputs and shared state, which only the model's own forward
pass can make. So that runs each time, with each earlier layer replaced by a record of what it
returned, and of what it put into the dicts and lists that it was given.
"""

import io
import pickle
import tempfile
from collections.abc import Callable, Mapping, MutableMapping
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from quantkit.errors import QuantkitError
from quantkit.kernels.general.weights import StoredWeights
from quantkit.models.general.model import GeneralModel
from quantkit.models.general.skeleton import ForwardError, Skeleton, Stop
from quantkit.models.general.supply import Supply, Wrapper, map_tensors, tensors_in
from quantkit.models.general.watch import check_causal, difference, probe_tokens

# Each is an argument's place or name, a key in it, and the value.
Changes = list[tuple[int | str, Any, Any]]
_PROBE_TOKENS, _TOLERANCE = 16, 1e-4
LAYER_BYTES = 256_000_000  # of the tensors that are in no site, what stays in memory for a layer


@dataclass
class LayerCall:
    """A layer's forward pass, with the arguments that the model made for it. It can run once."""

    forward: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def arguments(self) -> dict[int | str, Any]:
        return {**dict(enumerate(self.args)), **self.kwargs}  # type: ignore[dict-item]

    def run(self, skeleton: Skeleton, supply: Supply) -> tuple[Any, Changes]:
        before = self._contents()
        output = skeleton.call(supply, self.forward, *self.args, **self.kwargs)
        after = self._contents()
        return output, [(*at, x) for at, x in after.items() if before.get(at, before) is not x]

    def _contents(self) -> dict[tuple[int | str, Any], Any]:
        return {
            (where, key): value
            for where, each in self.arguments.items()
            if isinstance(each, MutableMapping | list)
            for key, value in (each.items() if isinstance(each, Mapping) else enumerate(each))
        }

    def apply(self, changes: Changes) -> None:
        for where, key, value in changes:
            container = self.arguments[where]
            if isinstance(container, list) and key == len(container):
                container.append(value)
            else:
                container[key] = value


class Records:
    """Of one `stream` of hidden states, in a file for each layer and batch.

    Unless it `keeps_all`, only the last layer's output is real, and zeros stand for the others'.
    """

    def __init__(
        self, model: GeneralModel, folder: Path, stream: str, keeps_all: bool, device: torch.device
    ) -> None:
        self._model, self._folder, self._stream = model, folder, stream
        self._keeps_all, self._device = keeps_all, device
        self._hollow: dict[tuple[int, int], Any] = {}  # those that take no memory

    def write(self, layer: int, batch: int, output: Any, changes: Changes) -> None:
        hollow = map_tensors(lambda x: x.new_zeros(()).expand(x.shape), output)
        self._hollow.pop((layer, batch), None)
        # A view would be saved with all that it is a view of.
        output, changes = map_tensors(Tensor.clone, (output, changes))
        for kind, value in ("output", output), ("outline", hollow):
            torch.save((value, changes), data := io.BytesIO())  # its own writer hides a full disk
            self._path(layer, batch, kind).write_bytes(data.getbuffer())

    def read(self, layer: int, batch: int, is_last: bool) -> tuple[Any, Changes]:
        whole = is_last or self._keeps_all
        if not whole and (layer, batch) in self._hollow:
            return self._hollow[layer, batch], []
        path = self._path(layer, batch, "output" if whole else "outline")
        output, changes = torch.load(path, self._device, weights_only=True)
        if not whole and not changes:
            self._hollow[layer, batch] = output
        return output, changes

    def complete(self, layers: int, batches: int) -> bool:
        """Whether the next layer after so many can be reached."""
        try:
            for layer in range(layers):
                for batch in range(batches):
                    self.read(layer, batch, layer == layers - 1)
        except (OSError, RuntimeError, EOFError, pickle.UnpicklingError):
            return False
        return True

    def forget(self, layer: int) -> None:
        """Once the layer after it is done."""
        if not self._keeps_all:
            self._remove(f"{layer}-*.output")

    def clear(self) -> None:
        self._remove("*.output")
        self._remove("*.outline")

    def reach(self, supply: Supply, layer: int, batch: int, tokens: Tensor) -> LayerCall:
        replay = _Replay(supply, self, self._model.watched.layers[:layer], batch)
        self._model.skeleton.run(replay, tokens)
        if replay.reached is None:
            raise ForwardError(
                f"The model does not run {self._model.watched.layers[layer]} on every text, so it "
                "cannot be calibrated. Use the recipe rtn, which takes no data."
            )
        return replay.reached

    def logits(self, supply: Supply, batch: int, tokens: Tensor) -> Tensor:
        """Once all the layers have been recorded."""
        replay = _Replay(supply, self, self._model.watched.layers, batch)
        logits: Tensor = self._model.skeleton.run(replay, tokens).logits
        return logits

    def _path(self, layer: int, batch: int, kind: str) -> Path:
        return self._folder / f"{self._stream}-{layer}-{batch}.{kind}"

    def _remove(self, pattern: str) -> None:
        for path in self._folder.glob(f"{self._stream}-{pattern}"):
            path.unlink()


class _Replay(Wrapper):
    """Stops at the first layer that is not `done`."""

    def __init__(self, supply: Supply, records: Records, done: list[str], batch: int) -> None:
        super().__init__(supply)
        self._records, self._done, self._batch = records, done, batch
        self._count = 0
        self.reached: LayerCall | None = None

    def layer(self, name: str, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if name in self._done[: self._count]:  # a model that loops runs it again, in float
            return forward(*args, **kwargs)
        call, index = LayerCall(forward, args, kwargs), self._count
        if index == len(self._done):
            self.reached = call
            raise Stop
        self._count += 1
        output, changes = self._records.read(index, self._batch, self._count == len(self._done))
        call.apply(changes)
        return output


def _layer_by_layer(
    model: GeneralModel, supply: Supply, tokens: Tensor, keeps_all: bool, device: torch.device
) -> Tensor | None:
    with tempfile.TemporaryDirectory() as folder:
        records = Records(model, Path(folder), "probe", keeps_all, device)
        try:
            for layer in range(len(model.watched.layers)):
                call = records.reach(supply, layer, 0, tokens)
                output, changes = call.run(model.skeleton, supply)
                if not tensors_in(output):
                    return None
                records.write(layer, 0, output, changes)
            return records.logits(supply, 0, tokens)
        except (ForwardError, pickle.PickleError):
            return None


@lru_cache(maxsize=1)
@torch.no_grad()
def needs_all_outputs(model: GeneralModel, device: torch.device) -> bool:
    """Whether a layer needs more than the last one's record. It refuses if no records will do."""
    supply = StoredWeights(model, device, LAYER_BYTES)
    length = min(_PROBE_TOKENS, model.spec.context)
    tokens = probe_tokens(length, model.spec.vocabulary).repeat(2, 1)
    tokens[1, length // 2 :] = tokens[1, length // 2 :].roll(1)
    whole = model.skeleton.run(supply, tokens).logits
    if whole.isnan().any():
        raise QuantkitError(
            f"{model.source.name} predicts NaN. Check that it runs before it is quantized."
        )
    check_causal(model.skeleton, whole[0], whole[1], 10 * _TOLERANCE)
    for keeps_all in False, True:
        logits = _layer_by_layer(model, supply, tokens, keeps_all, device)
        if logits is not None and difference(logits, whole) < _TOLERANCE:
            return keeps_all
    raise QuantkitError(
        f"Run one at a time, the layers of {type(model.skeleton.module).__name__} do not give what "
        "the whole model does, so it cannot be calibrated. Use the recipe rtn, which takes no data."
    )
