"""Running a GGUF file in llama.cpp. Of its programs, llama-perplexity is the one to save logits."""

import logging
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from quantkit.evaluation.quality import held_out_windows
from quantkit.export.target import NotRun, Trial
from quantkit.models.tokenizer import Tokenizer

_log = logging.getLogger(__name__)
_PROGRAM = "llama-perplexity"
_CONTEXT = 256  # the least that llama.cpp allots
_PIECE = 40  # tokens from each passage, so that prose, code and chat all meet the tokenizer


def read_logits(file: Path) -> tuple[list[int], Tensor]:
    """The first chunk's tokens, and the log-probabilities that follow those of its second half."""
    with file.open("rb") as stream:
        length, vocabulary, chunks = np.fromfile(stream, np.int32, 3, offset=len("_logits_"))
        tokens = np.fromfile(stream, np.int32, length * chunks)[:length]
        codes = ("codes", np.uint16, vocabulary + vocabulary % 2)
        row = np.dtype([("step", np.float32, (1,)), ("least", np.float32, (1,)), codes])
        rows = np.fromfile(stream, row, length - 1 - length // 2)
    logits = rows["codes"][:, :vocabulary] * rows["step"] + rows["least"]
    return tokens.tolist(), torch.from_numpy(logits)


def run_llama_cpp(path: Path, tokenizer: Tokenizer, context: int, threads: int) -> Trial:
    program = shutil.which(_PROGRAM)
    if program is None:
        raise NotRun(f"llama.cpp's {_PROGRAM} is not on the PATH")
    length = min(_CONTEXT, context)
    passages = [
        tokenizer.decode([token for token in window.tokens if token not in tokenizer.special_ids])
        for window in held_out_windows(tokenizer, _PIECE)
    ]
    text = "\n\n".join(passages)
    copies = 1 + 4 * length // len(tokenizer.encode(text))  # it needs two chunks
    text = "\n\n".join([text] * copies)
    with tempfile.TemporaryDirectory() as scratch:
        prompt, saved = Path(scratch, "text"), Path(scratch, "logits")
        prompt.write_text(text, encoding="utf-8")
        options = {"-m": path, "-f": prompt, "-c": length, "-b": length, "-t": threads}
        options |= {"--chunks": 1, "--kl-divergence-base": saved}
        command = [program, *(str(word) for pair in options.items() for word in pair)]
        done = subprocess.run(
            command, capture_output=True, text=True, errors="replace", check=False
        )
        if done.returncode or not saved.exists():
            lines = done.stderr.splitlines() or [f"exit status {done.returncode}"]
            causes = (line for line in lines if "error" in line or "GGML_ASSERT" in line)
            raise RuntimeError(next(causes, lines[-1]))
        tokens, logits = read_logits(saved)
    if tokens != tokenizer.encode(text)[:length]:
        _log.warning("llama.cpp's tokenizer gives other ids than the model's on a sample text.")
    return Trial("llama.cpp", tokens[:-1], logits, _CONTEXT)
