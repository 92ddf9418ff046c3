"""Chat requests for the benchmarks. Those in prompts.jsonl are model-written."""

import argparse
import json
from pathlib import Path


def add_prompt_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--prompts",
        type=Path,
        default=Path(__file__).with_suffix(".jsonl"),
        help='JSON lines with a "prompt" and any "kind"',
    )
    parser.add_argument("--kind", help="take only the prompts of this kind")
    parser.add_argument("--max-tokens", type=int, default=128)


def read_chats(path: Path, kind: str | None) -> list[list[dict[str, str]]]:
    lines = path.read_text(encoding="utf-8").splitlines()
    rows = [json.loads(line) for line in lines if line.strip()]
    texts = [row["prompt"] for row in rows if kind in (None, row.get("kind"))]
    if not texts:
        raise SystemExit(f"{path} has no such prompts.")
    return [[{"role": "user", "content": text}] for text in texts]
