"""KL against megabytes: quantkit's checkpoints beside llama.cpp's files with an importance matrix.

One scorer runs both on the same windows, with their weights decoded to float32, so neither side's
kernels count. Files and scores stay in the folder, and a second run does only what is missing.
Needs the `test` extras, and llama-quantize, llama-imatrix and llama-perplexity on the PATH.
"""

import hashlib
import re
import subprocess
import sys
from argparse import Namespace
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from itertools import islice
from pathlib import Path

import matplotlib
import torch
from arguments import script_parser
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter

import quantkit
from quantkit.data.documents import read_documents
from quantkit.evaluation.run import open_models
from quantkit.evaluation.scorer import Scorer
from quantkit.evaluation.windows import cut_windows
from quantkit.export.gguf.target import Gguf
from quantkit.formats.files import read_json, write_json
from quantkit.models.layers import Projection, Table
from quantkit.models.model import DerivedModel, Model
from quantkit.models.tokenizer import Tokenizer
from quantkit.models.weights import Linear
from quantkit.progress import silent

WINDOW, LLAMA_CPP_WINDOWS = 512, 8
TYPES = ["Q3_K_M", "IQ4_XS", "Q4_0", "Q4_K_M", "Q5_K_M", "Q6_K"]
OURS, THEIRS = "quantkit", "llama.cpp"
COLOURS = {OURS: "#1f6feb", THEIRS: "#7d8590"}


@dataclass
class Point:
    maker: str
    name: str
    megabytes: float
    kl: float
    kl_stderr: float | None
    top1: float


class Decoded(DerivedModel):
    """A checkpoint as a float model, so that no kernel rounds its activations or its head."""

    is_quantized, is_decoded = False, True

    def scheme(self, projection: Projection) -> None:
        return None

    def linear(self, projection: Projection, device: torch.device | str = "cpu") -> Linear:
        layer = self.base.linear(projection, device)
        return Linear(layer.floats(), layer.bias)

    def table(self, table: Table) -> torch.Tensor:
        return self.base.table(table)[:]


def made(path: Path, make: Callable[[Path], object]) -> Path:
    """It appears whole or not at all."""
    if not path.exists():
        print(f"Making {path}", file=sys.stderr)
        make(partial := path.with_stem(f"{path.stem}-partial"))
        partial.rename(path)
    return path


def run(program: str, *arguments: object) -> str:
    command = [program, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise SystemExit(f"{program} failed. It ended with:\n{done.stderr[-500:]}")
    return done.stdout + done.stderr


class LlamaCpp:
    def __init__(self, args: Namespace) -> None:
        self.args, self.folder = args, args.out
        self.options = "-c", WINDOW, "-b", WINDOW, "-t", args.threads

    def floats(self) -> Path:
        def make(path: Path) -> None:
            Gguf(Model(self.args.model)).write(stored := path.with_stem("stored"), silent)
            run("llama-quantize", stored, path, "F16", self.args.threads)
            stored.unlink()

        return made(self.folder / "float.gguf", make)

    def importance(self) -> Path:
        def make(path: Path) -> None:
            rows = list(islice(read_documents(self.args.data), self.args.imatrix_rows))
            if not all(isinstance(row, str) for row in rows):
                raise SystemExit("llama-imatrix takes only text. Give --data with rows of text.")
            (text := self.folder / "calibration.txt").write_text("\n\n".join(rows), "utf-8")
            files = "-m", self.floats(), "-f", text, "-o", path
            run("llama-imatrix", *files, "--no-ppl", *self.options)

        return made(self.folder / "imatrix.gguf", make)

    def quantized(self, kind: str) -> Path:
        def make(path: Path) -> None:
            files = "--imatrix", self.importance(), self.floats(), path
            run("llama-quantize", *files, kind, self.args.threads)

        return made(self.folder / f"{kind}.gguf", make)

    def _base_logits(self, path: Path) -> None:
        files = "-m", self.floats(), "-f", self.args.text, "--kl-divergence-base", path
        run("llama-perplexity", *files, "--chunks", LLAMA_CPP_WINDOWS, *self.options)

    def measure(self, model: Path) -> tuple[float, float]:
        """The megabytes of its GGUF file, and that file's KL as llama.cpp runs it."""
        file = model
        if model.is_dir():
            file = self.folder / f"{model.name}-{stamp(model)}.gguf"
            made(file, lambda path: Gguf(Model(model)).write(path, silent))

        def make(log: Path) -> None:
            base = made(self.folder / "base.logits", self._base_logits)
            files = "-m", file, "--kl-divergence-base", base
            log.write_text(run("llama-perplexity", *files, "--kl-divergence", *self.options))

        log = made(self.folder / f"{file.stem}-{stamp(file)}.log", make).read_text()
        if not (found := re.search(r"Mean\s+KLD:\s+(\S+)", log)):
            raise SystemExit(f"llama-perplexity gave no KL. It ended with:\n{log[-500:]}")
        return file.stat().st_size / 1e6, float(found[1])


def stamp(model: Path) -> str:
    """It changes when a file or a checkpoint is made again."""
    files = sorted(model.glob("*.safetensors")) if model.is_dir() else [model]
    marks = [(each.stat().st_size, each.stat().st_mtime_ns) for each in files]
    return hashlib.sha256(str(marks).encode()).hexdigest()[:8]


def claim_folder(args: Namespace) -> None:
    """What it holds must be of this model, data and text."""
    args.out.mkdir(parents=True, exist_ok=True)
    settings = {"model": args.model, "samples": args.samples, "imatrix_rows": args.imatrix_rows}
    for key in ("data", "text"):
        settings[key] = hashlib.sha256(getattr(args, key).read_bytes()).hexdigest()
    earlier = read_json(path := args.out / "settings.json", optional=True)
    if other := [key for key, value in earlier.items() if settings[key] != value]:
        raise SystemExit(f"{args.out} was made with another {other[0]}. Give another --out.")
    write_json(path, settings)


def our_checkpoint(args: Namespace, size: str) -> Path:
    if not (out := args.out / size).exists():
        print(f"Making {out}", file=sys.stderr)
        calibration = {"data": args.data, "samples": args.samples, "seq_len": WINDOW}
        quantkit.quantize(args.model, out=out, size=size, threads=args.threads, **calibration)
    return out


def score(args: Namespace, models: dict[Path, str]) -> list[Point]:
    """`models` has the maker of each. The base runs once, and only if one has no score yet."""
    path = args.out / f"scores-{args.windows}.json"
    known = read_json(path, optional=True)
    keys = {model: f"{model.name}-{stamp(model)}" for model in models}
    with ExitStack() as stack:
        if missing := [model for model in models if keys[model] not in known]:
            names = [(each, None, None) for each in (args.model, *missing)]
            (base, *opened), _ = open_models(names, WINDOW)
            text, tokenizer = read_documents(args.text), Tokenizer(base.source.folder)
            cut = cut_windows(text, tokenizer, seq_len=WINDOW, count=args.windows)
            scorer = Scorer(stack.enter_context(cut), silent, "cpu", args.threads)
            reference = stack.enter_context(scorer.reference(base, scorer.hidden(base)))
            for model, each in zip(missing, opened, strict=True):
                print(f"Scoring {model}", file=sys.stderr)
                scores = scorer.score(Decoded(each, each.spec), "float", reference, "")
                top1 = sum(scores.agreements) / sum(scores.tokens)
                name = model.name.removesuffix(".gguf")
                point = Point(models[model], name, each.files.size / 1e6, *scores.kl, top1)
                known[keys[model]] = asdict(point)
                write_json(path, known)
    return [Point(**known[key]) for key in keys.values()]


def draw(title: str, points: list[Point]) -> Figure:
    figure = Figure((7, 4), layout="constrained")
    panel = figure.subplots()
    for maker, colour in COLOURS.items():
        own = sorted((each for each in points if each.maker == maker), key=lambda x: x.megabytes)
        label = maker if maker == OURS else f"{maker}, with an importance matrix"
        line = [each.megabytes for each in own], [each.kl for each in own]
        panel.plot(*line, "o-", color=colour, label=label)
        for each in own if maker == THEIRS else ():
            place = {
                "xytext": (-14, -13) if each is own[0] else (5, 4),
                "textcoords": "offset points",
            }
            panel.annotate(
                each.name, (each.megabytes, each.kl), color=colour, size="small", **place
            )
    panel.set(xlabel="Megabytes", ylabel="KL from the original, nats a token", yscale="log")
    panel.yaxis.set_major_formatter("{x:g}")
    panel.yaxis.set_minor_formatter(NullFormatter())
    panel.set_title(title, loc="left", weight="bold")
    panel.margins(x=0.08)
    panel.grid(axis="y", which="both", alpha=0.2)
    panel.spines[["top", "right"]].set_visible(False)
    panel.legend(frameon=False)
    return figure


def read_arguments() -> Namespace:
    parser = script_parser(__doc__)
    parser.add_argument("model")
    parser.add_argument("--data", type=Path, required=True, help="a file of rows to calibrate on")
    parser.add_argument("--text", type=Path, required=True, help="a file to score on")
    parser.add_argument("-o", "--out", type=Path, required=True, help="the folder")
    parser.add_argument("--types", nargs="*", default=TYPES, help="of llama-quantize")
    parser.add_argument("--sizes", nargs="*", default=[], help="of `quantize --size`, as 105MB")
    parser.add_argument(
        "--checkpoints", nargs="*", type=Path, default=[], help="ours that exist, or their GGUF"
    )
    parser.add_argument("--samples", type=int, default=64, help="that we calibrate on")
    parser.add_argument("--imatrix-rows", type=int, default=32)
    parser.add_argument(
        "--windows", type=int, default=16, help=f"of {WINDOW} tokens, or 0 for none"
    )
    parser.add_argument(
        "--in-llama-cpp",
        action="store_true",
        help=f"also give llama-perplexity's KL of each as GGUF, on {LLAMA_CPP_WINDOWS} windows",
    )
    parser.add_argument("--chart", type=Path, help="an SVG file to draw")
    parser.add_argument("--threads", type=int, default=1)
    return parser.parse_args()


def main() -> None:
    args = read_arguments()
    claim_folder(args)
    llama_cpp = LlamaCpp(args)
    models = {llama_cpp.quantized(kind): THEIRS for kind in args.types}
    models |= dict.fromkeys(
        [*(our_checkpoint(args, x) for x in args.sizes), *args.checkpoints], OURS
    )
    if args.windows:
        points = sorted(score(args, models), key=lambda each: each.megabytes)
        print("| Made by | File | MB | KL | Same top token |\n|---|---|---:|---:|---:|")
        for each in points:
            kl = f"{each.kl:.4f}" + (f" ± {each.kl_stderr:.4f}" if each.kl_stderr else "")
            print(f"| {each.maker} | {each.name} | {each.megabytes:.1f} | {kl} | {each.top1:.1%} |")
        if args.chart:
            with matplotlib.rc_context({"svg.fonttype": "none"}):
                draw(Path(args.model).name, points).savefig(args.chart)
    if args.in_llama_cpp:
        rows = sorted((*llama_cpp.measure(x), maker, x.name) for x, maker in models.items())
        print("\n| Made by | File | MB as GGUF | KL in llama.cpp |\n|---|---|---:|---:|")
        for megabytes, kl, maker, name in rows:
            print(f"| {maker} | {name.removesuffix('.gguf')} | {megabytes:.1f} | {kl:.4f} |")


if __name__ == "__main__":
    main()
