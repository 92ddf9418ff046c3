"""The share of loading a model that goes to checking its tensors.

That is their checksums in one of quantkit's checkpoints, and the search for NaN in any other.
"""

import time
from unittest import mock

import psutil
from arguments import script_parser
from torch import Tensor

from quantkit.formats.source import Source
from quantkit.formats.tensors import Entry
from quantkit.runtime.llm import LLM


def main() -> None:
    parser = script_parser(__doc__)
    parser.add_argument("model")
    parser.add_argument("--device", default="cpu")
    arguments, spent, check = parser.parse_args(), [], Source._check_tensor

    def timed(source: Source, name: str, entry: Entry, tensor: Tensor) -> None:
        start = time.perf_counter()
        check(source, name, entry, tensor)
        spent.append(time.perf_counter() - start)

    with mock.patch.object(Source, "_check_tensor", timed):
        for run in "First", "Again":
            spent.clear()
            start = time.time()
            with LLM(arguments.model, device=arguments.device):
                loading, checks = time.time() - start, sum(spent)
            print(f"{run}: {checks:.3f} s of {loading:.2f} s of loading, {checks / loading:.1%}")
            if run == "First":
                whole = start + loading - psutil.Process().create_time()
                print(f"  and of {whole:.2f} s from the command, {checks / whole:.1%}")


if __name__ == "__main__":
    main()
