"""Fetch WikiText-2 (Merity et al., CC BY-SA) from the Hub, in the forms that the docs measure on.

test.txt           the raw test split
test-joined.txt    its rows joined by blank lines, as papers score it
valid.txt          the validation split without <unk>, to calibrate and train on
calibration.jsonl  64 evenly spaced passages of that
calibration.txt    the same passages as one text, for llama.cpp
"""

import json
from pathlib import Path

from arguments import script_parser
from datasets import load_dataset
from transformers import PreTrainedTokenizerFast

PASSAGES, PASSAGE_TOKENS = 64, 560  # so that each fills a sample of 512 when it is tokenized again


def read_rows(config: str, split: str) -> list[str]:
    return list(load_dataset("Salesforce/wikitext", config, split=split)["text"])


def cut_passages(text: str) -> list[str]:
    tokenizer = PreTrainedTokenizerFast.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    ids = tokenizer.encode(text, verbose=False)
    step = len(ids) // PASSAGES
    return [tokenizer.decode(ids[i * step : i * step + PASSAGE_TOKENS]) for i in range(PASSAGES)]


def main() -> None:
    parser = script_parser(__doc__)
    parser.add_argument("-o", "--out", type=Path, required=True, help="a folder")
    out = parser.parse_args().out

    test = read_rows("wikitext-2-raw-v1", "test")
    valid = "".join(read_rows("wikitext-2-v1", "validation")).replace(" <unk>", "")
    passages = cut_passages(valid)
    files = {
        # The docs' figures are from a copy with CRLF line ends, which llama.cpp reads as tokens.
        "test.txt": "".join(test).replace("\n", "\r\n"),
        "test-joined.txt": "\n\n".join(test),
        "valid.txt": valid,
        "calibration.jsonl": "".join(json.dumps({"text": text}) + "\n" for text in passages),
        "calibration.txt": "\n".join(passages),
    }
    out.mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        (out / name).write_bytes(text.encode())
        print(out / name)


if __name__ == "__main__":
    main()
