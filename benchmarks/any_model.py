"""Quantize tiny random models of transformers' causal types that have no family here.

    python benchmarks/any_model.py --sample 30 --seed 0
    python benchmarks/any_model.py --all
    python benchmarks/any_model.py opt mamba

Each goes through `quantize` with the default recipe and with rtn, and both checkpoints are loaded
in stock transformers. A type passes if that gives the logits that quantkit does, with no missing or
unused tensor, and if the default recipe has the lower KL on text that it was not calibrated on.
It needs the `test` extra, and exits with status 1 if any type is WRONG or FAILED.
"""

import gc
import io
import json
import logging
import random
import sys
import tempfile
import traceback
from collections import Counter
from contextlib import nullcontext, redirect_stderr
from pathlib import Path

import transformers
from arguments import script_parser

from quantkit import QuantkitError, quantize

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from any_tiny import (
    TEXT,
    held_out_kl,
    our_logits,
    save_any,
    stock_logits,
    types_without_family,
)
from checkpoints import without_report

from quantkit.models.general.watch import difference


def try_type(kind: str, folder: Path, recipe: str, report: bool) -> tuple[str, str]:
    """The outcome, and its figures or its reason."""
    try:
        source = save_any(folder / "float", kind)
        exact = stock_logits(source)
    except Exception as error:  # transformers itself cannot make, save or run it
        return "no model", f"{type(error).__name__}: {' '.join(str(error).split()):.150}"
    divergences = []
    for name, out in (recipe, folder / "chosen"), ("rtn", folder / "rtn"):
        data = None if name == "rtn" else TEXT
        try:
            with nullcontext() if report and name == recipe else without_report():
                result = quantize(source, name, out=out, data=data, samples=16, seq_len=96)
        except QuantkitError as error:
            return "refused", str(error)
        with redirect_stderr(io.StringIO()):  # compressed-tensors has no switch for its bars
            stock = stock_logits(result.out)
        if (error_size := difference(our_logits(result.out), stock)) > 1e-4:
            return "WRONG", f"stock transformers differs by {error_size:.1e} with {name}"
        divergences.append(held_out_kl(exact, stock))
    floats = len(result.left_in_float)
    figures = f"KL {divergences[0]:.2e}, with rtn {divergences[1]:.2e}, {floats} left in float"
    return "passed" if divergences[0] < divergences[1] else "no better", figures


def main() -> None:
    parser = script_parser(__doc__)
    parser.add_argument("types", nargs="*", help="model types, in place of a sample")
    parser.add_argument("--sample", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--all", action="store_true")
    parser.add_argument("--recipe", default="int4")
    parser.add_argument("--no-report", action="store_true", help="skip the quality report")
    args = parser.parse_args()
    logging.getLogger("quantkit").setLevel(logging.ERROR)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    every = types_without_family()
    chosen = args.types or (
        every if args.all else random.Random(args.seed).sample(every, args.sample)
    )
    outcomes: Counter[str] = Counter()
    for kind in chosen:
        with tempfile.TemporaryDirectory() as folder:
            try:
                outcome, detail = try_type(kind, Path(folder), args.recipe, not args.no_report)
            except Exception:  # of ours, or of transformers on our checkpoint
                outcome, detail = "FAILED", traceback.format_exc(-4)
        gc.freeze()  # or each collection between models would walk all of transformers
        outcomes[outcome] += 1
        print(f"{kind:28} {outcome:10} {detail}", flush=True)
    gc.unfreeze()  # or Triton's bindings would report the frozen objects as leaks at exit
    print(json.dumps(outcomes))
    sys.exit(bool(outcomes["WRONG"] or outcomes["FAILED"]))


if __name__ == "__main__":
    main()
