"""Training one draft head by distillation, on the target's hidden states and top logits."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from quantkit.kernels.reference import ReferenceOps
from quantkit.models.blocks.attention import SelfAttention
from quantkit.models.draft import head_rows
from quantkit.models.draft_spec import DraftSpec
from quantkit.models.model import Model
from quantkit.models.ops import Batch, Chunk, normalize, pack, project
from quantkit.models.weights import Linear
from quantkit.training.draft.initialisation import Moments, ridge
from quantkit.training.draft.samples import DistillationSample
from quantkit.training.draft.shampoo import Shampoo
from quantkit.training.loop import Training

BATCH = 12  # samples in a step
_RATE, _VECTOR_RATE, _DECAY = 0.03, 0.02, 0.05
_INPUT_RATE = 0.005  # the input projection starts near its best, so larger steps add noise
_REGRESSION_WEIGHT = 400.0  # of EAGLE's loss on hidden states, beside the cross-entropy
_TEMPERATURE = 0.7  # sharpens the targets, since acceptance mostly turns on the top token
_UNLIKELY = 0.02  # targets below this probability are dropped
_COMMON, _SAMPLED = 512, 512  # sampled softmax: tokens always in it, and those drawn
_FITTED_ROWS = 256  # samples in the least-squares start
_SHARPNESS = 20.0  # attention starts by scoring this times a cosine
_LOOKUP_GAIN = 2.5  # least squares shrinks attention's output more than suits the top token


def frequent_tokens(samples: Sequence[DistillationSample], vocabulary: int, count: int) -> Tensor:
    """The draft vocabulary, by the number of texts in which the model found a token likely.

    Tokenizers number their tokens roughly by frequency, which settles it for the rare ones.
    """
    mass = 1 / (1 + torch.arange(vocabulary) / count)
    for each in samples:
        ids, probs = each.likeliest[1:].flatten().long(), each.logits[1:].softmax(1).flatten()
        mass += torch.zeros(vocabulary).scatter_reduce(0, ids, probs, "amax")
    return mass.argsort(descending=True, stable=True)[:count]


@dataclass(frozen=True)
class _TrainingBatch:
    """A head's inputs, and for each of their rows the target's outputs at the place to predict."""

    inputs: Batch[Tensor]
    hidden_states: Tensor
    likeliest: Tensor
    logits: Tensor


class HeadTrainer:
    """The head drafts `ahead` places beyond the next token. `tokens` is from `frequent_tokens`.

    Hidden states have channels of very different sizes. So each tensor is trained as a parameter
    times a fixed scale that evens them out, and one learning rate suits every model.
    """

    def __init__(
        self, target: Model, spec: DraftSpec, ahead: int, tokens: Tensor, device: torch.device
    ) -> None:
        self._spec, self._ahead, self._device = spec, ahead, device
        self._embedding = target.load(spec.embedding, device=device)
        norm = target.spec.head.norm
        gain, *shift = (target.tensor(name).to(device, torch.float32) for name in norm.tensor_names)
        self._last_norm = (gain + norm.offset) * norm.scale, *shift
        rows = head_rows(target, tokens).to(device, torch.float32)
        self._rows = rows - rows.mean(0)  # the same softmax from smaller logits, for bf16's sake
        self._rank = torch.full([spec.vocabulary], len(tokens), device=device)
        self._rank[tokens] = torch.arange(len(tokens), device=device)
        self._parameters: dict[str, Tensor] = {}
        self._fixed: dict[str, Tensor] = {}
        self._scales: dict[str, Tensor] = {}
        self._centres: dict[str, Tensor] = {}  # by layer, the mean of its inputs

    def tensors(self) -> dict[str, Tensor]:
        """The head's own, as they are stored."""
        own = {name: x * self._scales.get(name, 1) for name, x in self._parameters.items()}
        for name, centre in self._centres.items():
            own[f"{name}.bias"] = own[f"{name}.bias"] - (own[f"{name}.weight"] * centre).sum(1)
        return own | self._fixed

    def prepare(
        self,
        examples: Sequence[DistillationSample],
        held_out: Sequence[DistillationSample],
        steps: int,
        seed: int,
    ) -> Training[DistillationSample]:
        self._start(examples[:_FITTED_ROWS], seed)
        matrices = [
            {"params": [tensor], "lr": _INPUT_RATE if "intake" in name else _RATE}
            for name, tensor in self._parameters.items()
            if tensor.dim() == 2
        ]
        vectors = [tensor for tensor in self._parameters.values() if tensor.dim() == 1]
        adam = torch.optim.AdamW(vectors, _VECTOR_RATE, betas=(0.9, 0.95), weight_decay=0)
        return Training(
            parameters=self._parameters,
            optimizers=[Shampoo(matrices, _RATE, _DECAY), adam],
            loss=self._loss,
            examples=examples,
            held_out=held_out,
            steps=steps,
            batch=BATCH,
            micro_batch=BATCH,
            checks=4,
            seed=seed,
        )

    def _collate(self, samples: Sequence[DistillationSample]) -> _TrainingBatch:
        counts = [max(0, len(each.tokens) - 1 - self._ahead) for each in samples]

        def gather(field: str, start: int) -> Tensor:
            columns = (getattr(each, field)[start:] for each in samples)
            parts = [column[:count] for column, count in zip(columns, counts, strict=True)]
            return torch.cat(parts).to(self._device)

        chunks = [Chunk(part.tolist()) for part in gather("tokens", 1).split(counts) if len(part)]
        inputs = pack(chunks, self._device, gather("hidden_states", 0).float())
        later = 1 + self._ahead
        states = gather("hidden_states", later).float()
        return _TrainingBatch(inputs, states, gather("likeliest", later), gather("logits", later))

    def _unit(self, x: Tensor) -> Tensor:
        """The target's last norm without its gain: all that matters of a hidden state."""
        norm = self._spec.head.norm
        apply = functional.layer_norm if norm.centered else functional.rms_norm
        return apply(x.float(), [norm.width], eps=norm.eps)

    def _ops(self) -> ReferenceOps:
        own = self.tensors()
        layers = [name.removesuffix(".weight") for name, x in own.items() if x.dim() == 2]
        linears = {name: Linear(own[f"{name}.weight"], own[f"{name}.bias"]) for name in layers}
        weights = replace(self._embedding, tensors=self._embedding.tensors | own, linears=linears)
        return ReferenceOps(weights, device=self._device)

    def _loss(self, samples: Sequence[DistillationSample]) -> tuple[Tensor, float]:
        batch, spec, ops = self._collate(samples), self._spec, self._ops()
        x = spec.forward(ops, batch.inputs).float()
        predicted, actual = (self._unit(each) / self._spread for each in (x, batch.hidden_states))
        regression = functional.smooth_l1_loss(predicted, actual, reduction="sum") / spec.width
        classification = self._cross_entropy(normalize(ops, spec.head.norm, x), batch)
        return classification + _REGRESSION_WEIGHT * regression, len(x)

    def _cross_entropy(self, x: Tensor, batch: _TrainingBatch) -> Tensor:
        """Sampled softmax, since the whole draft vocabulary would cost as much as the head.

        It takes the common tokens, this batch's targets, and a weighted sample of the rest.
        """
        ranks, count = self._rank[batch.likeliest], len(self._rows)
        probs = (batch.logits / _TEMPERATURE).softmax(1)
        probs = probs * ((probs > _UNLIKELY) & (ranks < count))
        ranks = ranks * (probs > 0)
        sure = torch.arange(count, device=x.device) < _COMMON
        sure[ranks] = True
        rest = (~sure).nonzero()[:, 0].tolist()
        drawn = random.Random(int(ranks.sum())).sample(rest, min(_SAMPLED, len(rest)))
        weights = sure.float()
        weights[drawn] = len(rest) / max(1, len(drawn))
        taken = weights > 0
        logits = functional.linear(x, self._rows[taken]).float() + weights[taken].log()
        columns = (taken.cumsum(0) - 1)[ranks]
        return -(logits.log_softmax(1).gather(1, columns) * probs).sum()

    @torch.no_grad()
    def _start(self, samples: Sequence[DistillationSample], seed: int) -> None:
        """The input projection starts at the least-squares fit, and the MLP as adding nothing."""
        spec, start, scales = self._spec, self._parameters, self._scales
        for name, shape in spec.stored_shapes().items():
            fill = torch.ones if name.endswith("norm.weight") else torch.zeros
            start[name] = fill(shape, device=self._device)
        # This one stays as it is, which spares the gradient of the widest layers' inputs.
        self._fixed = {name: start.pop(name) for name in spec.input_projection.norm.tensor_names}
        parts = (samples[i : i + BATCH] for i in range(0, len(samples), BATCH))
        moments = Moments(map(self._pairs, map(self._collate, parts)), spec.width, self._device)
        in_mean, mean = torch.split(moments.mean, 2 * spec.width)
        in_spread, self._spread = torch.split(moments.spread, 2 * spec.width)

        projection, mlp = spec.input_projection.projection.name, spec.sublayers[-1]
        start[f"{projection}.weight"] = moments.least_squares()
        start[f"{projection}.bias"] = mean / self._spread
        attention = spec.attention.sites if spec.attention else ()
        for name in (projection, *(site.name for site in (*attention[1:], mlp.sites[1]))):
            scales[f"{name}.weight"], scales[f"{name}.bias"] = self._spread[:, None], self._spread
        for name in (projection, *(site.name for site in attention[:1])):
            scales[f"{name}.weight"] = scales.get(f"{name}.weight", 1) / in_spread
            self._centres[name] = in_mean
        scales[f"{mlp.norms[0].name}.weight"] = 1 / self._spread.hypot(mean)
        up = start[f"{mlp.sites[0].name}.weight"]
        noise = torch.randn(up.shape, generator=torch.Generator().manual_seed(seed % 2**63))
        up.copy_(noise * spec.width**-0.5)
        gain, *shift = self._last_norm
        scales[f"{spec.head.norm.name}.weight"] = gain
        if shift:
            start[f"{spec.head.norm.name}.bias"] = shift[0]
        if spec.attention and isinstance(block := spec.attention.block, SelfAttention):
            self._start_attention(block, moments, self._collate(samples[: 5 * BATCH]))
        start |= {name: x.contiguous().clone().requires_grad_() for name, x in start.items()}

    def _start_attention(
        self, block: SelfAttention, moments: Moments, batch: _TrainingBatch
    ) -> None:
        """Start as an induction head, whose output is fitted to the input projection's residual."""
        attention, start = block.attention, self._parameters
        start[f"{block.qkv.name}.weight"] = moments.lookup(attention)
        start[f"{attention.name}.q_norm.weight"] *= _SHARPNESS * attention.head_dim**-0.5
        ops, rows, inputs = self._ops(), self._pairs(batch), 2 * self._spec.width
        fetched = block.attend(ops, project(ops, block.qkv, rows[:, :inputs]), batch.inputs)
        rows = (rows - moments.mean) / moments.spread
        missed = rows[:, inputs:] - rows[:, :inputs] @ moments.least_squares().T
        fit = ridge(fetched.T @ fetched / len(rows), fetched.T @ missed / len(rows), len(rows))
        start[f"{block.out.name}.weight"] = _LOOKUP_GAIN * fit

    def _pairs(self, batch: _TrainingBatch) -> Tensor:
        """Rows of [embedding | hidden state | later state], each normalised."""
        assert batch.inputs.hidden_states is not None
        ops = ReferenceOps(self._embedding, device=self._device)
        parts = self._spec.embedding.forward(ops, batch.inputs), batch.inputs.hidden_states
        return torch.cat([self._unit(x) for x in (*parts, batch.hidden_states)], 1)
