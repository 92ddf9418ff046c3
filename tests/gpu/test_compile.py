"""The kernels compile for real GPUs, in the configurations that the back end launches."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

SHARED_BYTES = {80: 163 * 1024, 89: 99 * 1024, 90: 227 * 1024, 100: 227 * 1024}  # for one program
PRODUCTS = {80: "mma.sync", 89: "mma.sync", 90: "wgmma", 100: "tcgen05.mma"}
DENSE = "row_op", "linear", "rotate_and_cache", "attend", "merge"
KERNELS = (*DENSE, "route", "sort_choices", "combine", "convolve", "recur", "shrink", "expand")


@pytest.fixture(scope="module")
def report():
    environment = {k: v for k, v in os.environ.items() if k != "TRITON_INTERPRET"}
    environment["PYTHONPATH"] = str(Path(__file__).parents[2])  # for a bare checkout
    script = Path(__file__).with_name("compile_offline.py")
    command = [sys.executable, script, *map(str, SHARED_BYTES)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    return [json.loads(line) for line in done.stdout.splitlines()]


@pytest.fixture(params=SHARED_BYTES)
def sm(request):
    return request.param


@pytest.fixture
def kernels(report, sm):
    def select(*names):
        chosen = [each for each in report if each["sm"] == sm and each.get("kernel") in names]
        assert {each["kernel"] for each in chosen} == set(names)
        return chosen

    return select


def has(kernel, *words):
    return any(all(word in name for word in words) for name in kernel["instructions"])


def test_every_kernel_fits_shared_memory_and_registers(kernels, sm):
    for kernel in kernels(*KERNELS):
        assert kernel["shared"] <= SHARED_BYTES[sm], kernel
        assert kernel["spilled"] <= 64, kernel  # bytes a thread


def test_products_run_on_the_tensor_cores_of_their_type(kernels, sm):
    types = {"float16": "f16", "bfloat16": "bf16", "float32": "tf32", "int8": "s8"}
    types |= {"float8_e4m3fn": "e4m3"} if sm >= 89 else {}
    operands = set()
    for kernel in kernels("linear"):
        operands.add(operand := types[kernel["x"].removeprefix("torch.")])
        typed = "" if sm == 100 else f".{operand}.{operand}"  # there a descriptor has the types
        assert has(kernel, PRODUCTS[sm], typed), kernel
    assert operands == set(types.values())


def test_attention_runs_on_tensor_cores(kernels, sm):
    for kernel in kernels("attend"):
        product = PRODUCTS[sm] if kernel["QUERIES"] == "128" else "mma.sync"
        assert has(kernel, product, "" if "tcgen" in product else ".f16.f16"), kernel


def test_loads_are_asynchronous_and_by_tma_on_hopper(kernels, sm):
    for kernel in kernels("linear", "attend"):
        if kernel.get("HEAD_OUTPUTS") == "512":  # a head's 128 inputs are one step, with no loop
            continue
        tma = kernel.get("TMA") == "True"
        assert has(kernel, "cp.async.bulk.tensor" if tma else "cp.async.c"), kernel
    assert any(kernel["TMA"] == "True" for kernel in kernels("linear")) == (sm == 90)


def test_grouped_products_and_the_longest_heads_are_among_them(kernels):
    grouped = [kernel for kernel in kernels("linear") if kernel["routes"] != "None"]
    assert {(x["FORM"], x["tiles"]) for x in grouped} >= {
        (form, tiles) for form in ("plain", "int4") for tiles in ("None", "torch.int32")
    }
    assert {kernel["ROWS"] for kernel in grouped} == {"16", "32", "64", "128"}
    assert {("512", "None"), ("64", "torch.float32")} <= {
        (kernel["HEAD_DIM"], kernel["sinks"]) for kernel in kernels("attend")
    }


def test_a_recurrence_loads_its_tokens_ahead(kernels):
    recurrences = kernels("recur")
    assert {(x["DELTA"], x["KEY_DIM"], x["COLUMNS"]) for x in recurrences} == {
        *((delta, "128", columns) for delta in ("True", "False") for columns in ("8", "16")),
        ("False", "256", "16"),
    }
    assert [kernel for kernel in recurrences if not has(kernel, "cp.async.c")] == []


@pytest.mark.parametrize("sm", [80, 89, 90])  # Blackwell's tensor cores read no registers
def test_decoded_weights_stay_in_registers(kernels, sm):
    decoded = [kernel for kernel in kernels("linear") if kernel["FORM"] != "plain"]
    assert {"int3", "int4", "int8", "fp4", "fp8"} <= {kernel["FORM"] for kernel in decoded}
    # Before Hopper, Triton sends a width that has a plane of one bit through shared memory.
    exempt = () if sm == 90 else ("int3", "int5")
    assert [x for x in decoded if x["restaged"] and x["FORM"] not in exempt] == []


def test_a_packed_table_is_among_them(kernels):
    assert "3" in {kernel["TABLE_BITS"] for kernel in kernels("row_op")}


def test_a_product_passes_no_pointers_between_threads(kernels):
    assert [kernel for kernel in kernels("linear") if kernel["moves_pointers"]] == []


def test_a_kernel_that_starts_early_waits_before_it_copies_stores_or_ends(kernels, sm):
    for kernel in kernels(*KERNELS):
        assert kernel["waits"] == (kernel["launch_pdl"] == "True") == (sm == 90), kernel


def test_a_change_of_batch_compiles_nothing_new(report):
    assert {each["steady"] for each in report if "steady" in each} == {True}
