"""Reading the `qweight` layouts: AutoAWQ's GEMM, and GPTQ's two versions.

Their configs have half a dozen ways to exempt a layer or to give it other settings. The tensors
say the same in one way, so they decide which layers are quantized, and how.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor

from quantkit.errors import QuantkitError
from quantkit.formats.coding import (
    FLOATS,
    HEAD,
    Coding,
    Read,
    StoredLayer,
    note_unknown,
    unsupported,
)
from quantkit.formats.weight import NUMBER_FORMATS, QuantizedWeight, Scheme

METHODS = ("awq", "gptq", "auto-round")
_Layout = Literal["awq", "gptq", "gptq_v2"]
_AUTO_ROUND: dict[str, _Layout] = {
    "auto_round": "gptq_v2",
    "auto_round:gptqmodel": "gptq_v2",
    "auto_round:auto_gptq": "gptq",
    "auto_round:auto_awq": "awq",
}
_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]  # where each of eight outputs lies in its word
_ONES = {4: 0x11111111, 8: 0x01010101}
_GROUP_SIZES = (32, 64, 128, 256, 512, 1024, 16)
_DTYPES = {"qweight": ("I32",), "qzeros": ("I32",), "scales": FLOATS}
_KEYS = {
    # Read here, or else told by the tensors.
    *("quant_method", "method", "version", "format", "checkpoint_format", "packing_format"),
    *("is_marlin_format", "backend", "bits", "w_bit", "group_size", "q_group_size", "sym"),
    *("zero_point", "desc_act", "pack_dtype", "data_type", "act_bits", "lm_head", "dynamic"),
    *("modules_to_not_convert", "modules_in_block_to_quantize", "block_name_to_quantize"),
    *("to_quant_block_names", "quant_block_list", "extra_config", "scale_dtype"),
    *("act_data_type", "act_dynamic", "act_group_size", "act_sym"),
    # How the codes were chosen.
    *("damp_percent", "damp_auto_increment", "static_groups", "true_sequential", "mse", "meta"),
    *("act_group_aware", "hyb_act", "dataset", "tokenizer", "batch_size", "pad_token_id", "amp"),
    *("model_seqlen", "module_name_preceding_first_block", "cache_block_outputs", "pack_impl"),
    *("model_name_or_path", "model_file_base_name", "autoround_version", "provider", "iters"),
    *("lr", "minmax_lr", "nsamples", "seqlen", "gradient_accumulate_steps", "low_gpu_mem_usage"),
    *("enable_minmax_tuning", "enable_norm_bias_tuning", "enable_quanted_input", "train_bs"),
    # Which of another runtime's kernels to use.
    *("use_exllama", "disable_exllama", "exllama_config", "use_cuda_fp16", "max_input_length"),
    *("do_fuse", "fuse_max_seq_len", "modules_to_fuse"),
}
_SAMPLED_WORDS = 64  # of each output, to see whether a layer's weights centre on zero


def _read_layout(config: Mapping[str, Any]) -> _Layout:
    method = config["quant_method"]
    if method == "awq":
        version = str(config.get("version") or config.get("format") or "gemm").lower()
        backend = str(config.get("backend")).lower()
        if version != "gemm" or backend == "llm-awq":
            raise unsupported(f"the AWQ layout {backend if version == 'gemm' else version!r}")
        return "awq"
    if method == "gptq":
        stored = str(config.get("checkpoint_format") or config.get("format") or "gptq").lower()
        stored = "marlin" if config.get("is_marlin_format") else stored
        if stored not in ("gptq", "gptq_v2"):
            raise unsupported(f"the GPTQ checkpoint_format {stored!r}")
        return "gptq" if stored == "gptq" else "gptq_v2"
    stored = config.get("packing_format", "auto_round:auto_gptq")
    if stored not in _AUTO_ROUND:
        raise unsupported(f"the packing_format {stored!r}")
    return _AUTO_ROUND[stored]


def _in_words(layer: StoredLayer, key: str) -> bool:
    return layer.read(key).dtype == torch.int32


class Packing:
    """What the `quantization_config` of one of `METHODS` says."""

    has_codes, kv_scales = True, False

    def __init__(self, config: Mapping[str, Any]) -> None:
        self.layout = layout = _read_layout(config)
        bits = int(config.get("bits", config.get("w_bit", 4)))
        if bits not in ((4,) if layout == "awq" else (4, 8)):
            raise unsupported(f"{bits}-bit {config['quant_method']} weights")
        usual = {"pack_dtype": "int32", "data_type": "int", "act_bits": 16}
        usual |= dict.fromkeys(("adapter", "rotation_config"))
        for key, value in usual.items():
            if (config.get(key) or value) != value:
                raise unsupported(f"the {key} {config[key]!r}")
        size = int(config.get("group_size", config.get("q_group_size", 128)))
        symmetric = config.get("sym", not config.get("zero_point", layout == "awq"))
        self.stated = Scheme(bits, "int", symmetric, size if size > 0 else None)
        self.notes = note_unknown(config, _KEYS)
        self._indexed = layout != "awq" and bool(config.get("desc_act"))
        self._version_checked = layout == "awq"

    def scheme(self, module: str) -> Scheme | None:
        return None if module == HEAD else self.stated

    def coding(self, layer: StoredLayer) -> Coding | None:
        words, outputs, inputs = layer.shape("qweight"), layer.outputs, layer.inputs
        if words is None and layer.shape("weight"):
            return None
        bits = self.stated.bits
        if self.layout != "awq" and words and words[0] * 32 % inputs == 0:
            bits = words[0] * 32 // inputs
        if bits not in _ONES:
            raise unsupported(f"{bits}-bit weights in {layer.name}")
        size = self._group_size(layer)
        groups, packed = -(-inputs // (size or inputs)), -(-outputs * bits // 32)
        rows = (inputs, packed) if self.layout == "awq" else (-(-inputs * bits // 32), outputs)
        shapes = {"qweight": rows, "qzeros": (groups, packed), "scales": (groups, outputs)}
        whole = layer.shape("qzeros") == shapes["qzeros"] and _in_words(layer, "qzeros")
        scheme = Scheme(bits, "int", whole and self._is_symmetric(layer, bits), size)
        if whole and words == rows and not self._version_checked and _in_words(layer, "qweight"):
            self._check_version(layer, bits)
        unpack = partial(self._unpack, scheme, outputs, inputs)
        coding = Coding(scheme, shapes, unpack, dtypes=_DTYPES)
        return coding.evened(layer, "g_idx" if self._indexed or layer.shape("g_idx") else None)

    def _check_version(self, layer: StoredLayer, bits: int) -> None:
        """Weights average 0. With the zero points of GPTQ's other version, they average a step."""
        self._version_checked = True
        words = layer.read("qweight")[:_SAMPLED_WORDS].T
        codes = NUMBER_FORMATS["int", bits].unpack(words, words.shape[1] * 32 // bits)
        offset = codes.float().mean() - self._zeros(layer.read, bits, layer.outputs).float().mean()
        if round(offset.item()) == (-1 if self.layout == "gptq" else 1):
            other = "gptq_v2" if self.layout == "gptq" else "gptq"
            self.notes.append(
                f"The zero points of {layer.name} seem to be off by one, as in the other version "
                f"of the GPTQ format. If the answers are poor, set checkpoint_format to {other!r}."
            )

    def _group_size(self, layer: StoredLayer) -> int | None:
        """The stated size, unless the layer has the scales of another."""
        stated, inputs = self.stated.group_size, layer.inputs
        groups = (layer.shape("scales") or (0,))[0]
        sizes = (stated, None, *_GROUP_SIZES)
        return next((size for size in sizes if -(-inputs // (size or inputs)) == groups), stated)

    def _is_symmetric(self, layer: StoredLayer, bits: int) -> bool:
        least, most = self._zeros(layer.read, bits, layer.outputs).aminmax()
        if self.layout != "awq" and self.stated.symmetric and least == most and most.abs() == 1:
            raise QuantkitError(
                f"The zero points of {layer.name} are all off by one, so the checkpoint is in the "
                "other version of the GPTQ format. Set checkpoint_format to "
                f"{'gptq_v2' if most > 0 else 'gptq'!r} in its quantization_config."
            )
        return bool(least == most == 0)

    def _by_output(self, words: Tensor, bits: int, outputs: int) -> Tensor:
        """From words that run along the outputs, to [outputs, rows of words]."""
        codes = NUMBER_FORMATS["int", bits].unpack(words, outputs).T
        if self.layout == "awq":
            codes = torch.unflatten(codes, 0, (-1, 8))[:, _AWQ_NIBBLES].flatten(0, 1)
        return codes.contiguous()

    def _zeros(self, read: Read, bits: int, outputs: int) -> Tensor:
        words = read("qzeros")
        if self.layout == "gptq":  # 1 was taken from each, word-wide, so a 0 borrowed from the next
            words = (words.long() + _ONES[bits]).int()
        return self._by_output(words, bits, outputs)

    def _unpack(self, scheme: Scheme, outputs: int, inputs: int, read: Read) -> QuantizedWeight:
        if self.layout == "awq":
            codes = self._by_output(read("qweight"), scheme.bits, outputs)
        else:
            codes = scheme.number.unpack(read("qweight").T, inputs)
        zeros = self._zeros(read, scheme.bits, outputs)
        return QuantizedWeight(codes, read("scales").T.contiguous(), zeros, scheme)
