"""The ONNX folder: the graph, its external data, and the config of onnxruntime-genai."""

import os
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch

from quantkit.errors import QuantkitError
from quantkit.export.compare import sample_tokens
from quantkit.export.onnx.builder import Builder
from quantkit.export.onnx.linear import block_size, container, is_int8_product, runs_in_integers
from quantkit.export.onnx.lower import MASK, PAST, TOKENS, Lowering, cache_names
from quantkit.export.onnx.rules import rules
from quantkit.export.target import NotRun, Target, Trial, require_memory
from quantkit.formats.files import read_json
from quantkit.formats.writer import copy_companions
from quantkit.kernels.graph import Graph, Tracer
from quantkit.kernels.optimise import optimise
from quantkit.kernels.served import ServedWeights
from quantkit.models.model import Model
from quantkit.models.spec import ModelSpec
from quantkit.models.tokenizer import Tokenizer
from quantkit.models.tokenizer_files import mistral_file
from quantkit.phrases import not_installed
from quantkit.progress import Progress

_GRAPH, _DATA = "model.onnx", "model.onnx.data"
_HEAD_MULTIPLE = 8  # of GroupQueryAttention's head size
_DEFAULT_LENGTH = 4096  # genai reserves a cache of max_length tokens at once
_DECODED = 8  # tokens that the comparison feeds one at a time
_SAMPLING = ("do_sample", "temperature", "top_k", "top_p", "repetition_penalty")


def _unheld(spec: ModelSpec) -> Iterator[str]:
    if spec.stateful:
        yield "recurrent layers"
    if any(each.latent for each in spec.attentions):
        yield "latent attention"
    if spec.experts:
        yield "a mixture of experts"
    if any(each.sinks for each in spec.attentions):
        yield "attention sinks"
    if any(each.stream_scale for each in spec.sublayers):
        yield "Gemma 4's layer scalars and norms on the values"


class Onnx(Target):
    def __init__(self, model: Model) -> None:
        super().__init__(model)
        if unheld := next(_unheld(self.spec), None):
            raise QuantkitError(
                f"{model.source.name} has {unheld}, which quantkit does not write as ONNX. "
                "Use --format gguf or dense."
            )
        self._weights = ServedWeights(model, widen_permuted=False)  # their inputs are gathered
        self._attention = attention = self.spec.uniform_attention("onnxruntime-genai")
        if attention.head_dim % _HEAD_MULTIPLE:
            raise QuantkitError(
                f"The head size is {attention.head_dim}, and ONNX Runtime's attention needs a "
                f"multiple of {_HEAD_MULTIPLE}. Use another --format."
            )
        head = self.spec.head.projection
        if head not in self.schemes and self._weights.scheme(head):
            self.note("The head is rounded to int8, as it is when quantkit runs the checkpoint.")
        for layer, scheme in self.schemes.items():
            if scheme.activations == "static":
                model.input_scale(layer)  # which refuses one that is 0 or not finite
            if is_int8_product(scheme):
                continue
            if block_size(scheme, layer.inputs):
                self.note_float_inputs(layer, "ONNX Runtime rounds them by block.")
                if (wider := container(scheme)) is not scheme.number:
                    self.note(f"{scheme.number.name} is stored, exactly, as {wider.name}.", layer)
            else:
                self.note(f"no operator takes {scheme}, so it runs in float32.", layer)
        if short := self.spec.short_context:
            self.note(
                "LongRoPE has its long factors at every length. "
                f"For the short ones, give --max-model-len {short}."
            )
        self.note_kv_scales()
        self.note_foreign()
        self._tokenizer: Tokenizer | None = None
        try:
            self._tokenizer = Tokenizer(model.source.folder)
        except QuantkitError as error:
            self.note(f"onnxruntime-genai will take only token ids. {error}")
        if self._tokenizer and "'Digits'" in str(self._tokenizer.description()["pre_tokenizer"]):
            self.note(
                "onnxruntime-genai skips this tokenizer's splitting of digits, so some texts get "
                "other ids there. Give it ids from the tokenizers library."
            )

    def write(self, path: Path, progress: Progress) -> None:
        spec, tracer = self.spec, Tracer()
        graph = Graph(spec.head.forward(tracer, spec.forward(tracer, tracer.batch)))
        graph = optimise(graph, self._weights.tensor, rules(self.model, self._weights))
        with (path / _DATA).open("wb") as data:
            lowered = Lowering(Builder(data), self._weights).model(graph, spec, progress)
        (path / _GRAPH).write_bytes(lowered.SerializeToString())
        folder, written = self.model.source.folder, {"genai_config.json": self._genai_config()}
        # genai reads only this file, which may be missing, or corrected from Mistral's own.
        if self._tokenizer and (mistral_file(folder) or not (folder / "tokenizer.json").exists()):
            written["tokenizer.json"] = self._tokenizer.description()
        copy_companions(folder, path, written)

    def run(self, path: Path, threads: int) -> Trial:
        if not find_spec("onnxruntime"):
            raise NotRun(not_installed("onnxruntime", "onnx"))
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
        import onnxruntime

        schemes = {p: self._weights.scheme(p) for p in self.projections}
        floats = [p for p, scheme in schemes.items() if not (scheme and runs_in_integers(scheme))]
        widened = 4 * sum(p.inputs * p.outputs for p in floats)
        require_memory("ONNX Runtime", 2 * ((path / _DATA).stat().st_size + widened))
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        session = onnxruntime.InferenceSession(path / _GRAPH, options, ["CPUExecutionProvider"])
        tokens, logits = sample_tokens(self.model), []
        past = {
            name: np.zeros((1, each.kv_heads, 0, each.head_dim), np.float32)
            for each in self.spec.attentions
            for name in cache_names(PAST, each)
        }
        stops = range(max(1, len(tokens) - _DECODED), len(tokens) + 1)
        for start, stop in zip([0, *stops], stops, strict=False):
            step = {TOKENS: np.array([tokens[start:stop]]), MASK: np.ones((1, stop), np.int64)}
            rows, *present = session.run(None, step | past)
            past = dict(zip(past, present, strict=True))
            logits.append(torch.from_numpy(rows[0]))
        runtime = f"ONNX Runtime {onnxruntime.__version__}"
        return Trial(runtime, tokens, torch.cat(logits), self.spec.context)

    def _genai_config(self) -> dict[str, Any]:
        spec, folder, attention = self.spec, self.model.source.folder, self._attention
        generation = read_json(folder / "generation_config.json", optional=True)
        stated = self.model.source.config | generation
        ends = np.ravel(stated.get("eos_token_id") or []).tolist()
        ends = sorted(self._tokenizer.eos_ids) if self._tokenizer else ends
        ids = {key: stated.get(key) for key in ("bos_token_id", "pad_token_id")}
        ids = {key: token for key, token in ids.items() if isinstance(token, int) and token >= 0}
        if ends:
            ids = {"pad_token_id": ends[0], **ids, "eos_token_id": ends}
        decoder = {
            "filename": _GRAPH,
            "hidden_size": spec.width,
            "head_size": attention.head_dim,
            "num_attention_heads": attention.heads,
            "num_key_value_heads": attention.kv_heads,
            "num_hidden_layers": spec.depth,
        }
        sizes = {"context_length": spec.context, "vocab_size": spec.vocabulary}
        search = {key: stated[key] for key in _SAMPLING if stated.get(key) is not None}
        search |= {"max_length": min(spec.context, _DEFAULT_LENGTH)}
        return {
            "model": {"type": "decoder", **sizes, **ids, "decoder": decoder},
            "search": search | {"past_present_share_buffer": True},
        }
