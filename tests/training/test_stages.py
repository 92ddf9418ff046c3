"""`finetune --pp`, against one process."""

import dataclasses
import json
import os
import shutil
import signal
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner
from forked_ranks import hosts, on_ranks
from safetensors.torch import load_file
from tiny import random_tokens, save_tiny

from quantkit import QuantkitError
from quantkit.cli import main
from quantkit.data.examples import Example
from quantkit.distributed.group import given_ranks, open_group
from quantkit.evaluation.quality import QualityReport
from quantkit.models.model import Model
from quantkit.training import loop, qat
from quantkit.training.distillation import Student, Teacher
from quantkit.training.finetune import finetune
from quantkit.training.qlora import Adapters
from quantkit.training.stages import Pipeline

pytestmark = pytest.mark.slow


def gradients(rank, method, folder, base, lengths):
    """The gradient, the loss, the order of forward and backward passes, and the tensors read."""
    read, tensor, order = set(), Model.tensor, []
    Model.tensor = lambda model, name: read.add(name) or tensor(model, name)
    rows = [[tuple(random_tokens(n, seed=n)) for n in some] for some in lengths]
    with open_group(given_ranks()[1], "cpu", 1) as group:
        if method == "qat":
            teacher = Teacher(Model(base), [], group)
            learner, batches = Student(Model(folder), teacher, group), rows
        else:
            learner = Adapters(Model(folder), 4, 0, group)
            batches = [[Example(row, tuple(range(2, len(row)))) for row in some] for some in rows]
        for name, x in learner.trained.items():  # from zeros, half of the gradients would be 0
            generator = torch.Generator().manual_seed(sum(name.encode()))
            x.data += 0.02 * torch.randn(x.shape, generator=generator)
        hidden = learner.hidden
        learner.hidden = lambda *args: order.append("F") or hidden(*args)
        x.register_hook(lambda _: order.append("B"))
        if group.size > 1:
            Pipeline(learner, group).backward(batches, nullcontext)
        else:
            sum(learner.loss(batch)[0] for batch in batches).backward()
        passes, loss = "".join(order), Pipeline(learner, group) if group.size > 1 else learner.loss
        mean = loop.mean_loss(loss, [example for batch in batches for example in batch] * 3, 1)
    return {name: x.grad for name, x in learner.trained.items()}, mean, passes, read


@pytest.mark.parametrize(
    ("method", "variant", "lengths", "orders"),
    [
        ("qlora", "llama", [[9, 30], [50], [4], [17, 17]], ["FFFBFBBB", "FFBFBFBB", "FBFBFBFB"]),
        ("qat", "gemma3", [[9, 30], [50], [4]], ["FFBFBB", "FBFBFB"]),
        ("qat", "llama-mha-tied", [[21]], ["FB", "FB", "FB"]),  # fewer micro-batches than stages
    ],
)
def test_one_forward_one_backward_gives_the_gradients_of_one_process(
    convert, tmp_path, method, variant, lengths, orders
):
    base = save_tiny(tmp_path / "base", variant, num_hidden_layers=len(orders))
    arguments = method, convert(base, "rtn"), base, lengths
    [(expected, loss, *_)] = on_ranks([tmp_path], gradients, *arguments)
    stages = on_ranks([tmp_path] * len(orders), gradients, *arguments)
    assert sorted(name for found, *_ in stages for name in found) == sorted(expected)
    for rank, (found, mean, order, read) in enumerate(stages):
        assert (mean, order) == (pytest.approx(loss, rel=1e-6), orders[rank])
        assert {name.split(".")[2] for name in read if ".layers." in name} == {str(rank)}
        assert rank in (0, len(orders) - 1) or all(".layers." in name for name in read)
        for name, gradient in found.items():
            size = expected[name].abs().max()
            assert size > 0
            torch.testing.assert_close(gradient, expected[name], rtol=0, atol=1e-5 * size)


def tuned(rank, model, method, data, kill=False, **options):
    """The result, and the steps taken. With `kill`, rank 1 dies as it renames its second save."""
    blank = QualityReport(
        kl=0, kl_stderr=0, top1=0, perplexity=0, base_perplexity=0, tokens=0, text=""
    )
    report = dataclasses.replace(blank, previous=blank)
    qat.evaluate_checkpoint, qat.write_card = lambda *a, **k: report, lambda *a, **k: None
    loop.has_bf16, loop._SAVE_SECONDS = lambda device: False, -1 if rank == 0 else 1e9
    steps, take_step, replace = [], loop._take_step, Path.replace
    loop._take_step = lambda training, step: steps.append(step) or take_step(training, step)

    def dying(draft, path):
        if len(steps) == 2:
            loop.time.sleep(0.5)  # while rank 0 renames its own
            os.kill(os.getpid(), signal.SIGKILL)
        return replace(draft, path)

    Path.replace = dying if kill and rank else replace
    options = {"out": "out", "steps": 5, "seq_len": 48, "pp": given_ranks()[1]} | options
    data = data and str(data)
    return finetune(model, method=method, data=data, device="cpu", threads=1, **options), steps


def stored(folder):
    return load_file(next(folder.glob("*.safetensors")))


@pytest.mark.parametrize("method", ["qlora", "qat"])
@pytest.mark.parametrize("family", ["llama", pytest.param("qwen3_moe", marks=pytest.mark.slow)])
def test_two_stages_learn_what_one_process_does(convert, tiny, text, tmp_path, family, method):
    arguments = convert(tiny(family), "rtn"), method, text if method == "qlora" else None
    [(alone, _)] = on_ranks([tmp_path], tuned, *arguments, out="alone", batch_size=3)
    (result, _), (told, _) = on_ranks([tmp_path] * 2, tuned, *arguments, batch_size=3)
    assert result == told
    assert result.best_step == alone.best_step > 0
    assert result.loss_before == pytest.approx(alone.loss_before, rel=1e-5)
    assert result.loss_after == pytest.approx(alone.loss_after, rel=1e-4)
    found, expected = stored(tmp_path / "out"), stored(tmp_path / "alone")
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-4)
    assert not (tmp_path / "out.partial").exists()


def test_stages_resume_together_though_one_died_while_saving(tiny, text, tmp_path):
    places, arguments = hosts(tmp_path, 2), (tiny(), "qlora", "data.txt")
    shutil.copy(text, places[0] / "data.txt")  # which the worker does not need
    on_ranks(places, tuned, *arguments, out="unbroken")
    error, _ = on_ranks(places, tuned, *arguments, kill=True)
    assert "Rank 1 was killed" in str(error)
    shutil.copytree(places[0] / "out.partial", places[0] / "half.partial")  # and none on host 1
    for out, expected in ("out", [2, 3, 4]), ("half", [0, 1, 2, 3, 4]):
        assert [steps for _, steps in on_ranks(places, tuned, *arguments, out=out)] == [
            expected
        ] * 2
        torch.testing.assert_close(
            stored(places[0] / out), stored(places[0] / "unbroken"), rtol=0, atol=0
        )
    assert not any(places[1].iterdir())


def test_qat_names_a_host_that_cannot_see_the_new_layers(convert, tiny, text, tmp_path):
    error, _ = on_ranks(hosts(tmp_path, 2), tuned, convert(tiny(), "rtn"), "qat", text)
    assert isinstance(error, QuantkitError)
    assert "Rank 1 cannot see out.partial" in str(error)


def test_stages_that_do_not_fit_the_model_or_the_ranks_are_refused(tiny, text, tmp_path):
    with pytest.raises(QuantkitError, match="--pp is 3, and the model has 2 layers"):
        finetune(tiny(), method="qlora", data=str(text), out=tmp_path / "out", pp=3)
    for error in on_ranks([tmp_path] * 2, tuned, tiny(), "qlora", text, pp=1):
        assert "torchrun started 2 ranks, and --pp is 1" in str(error)


@pytest.mark.usefixtures("forked_ranks")
def test_the_command_starts_its_own_stages(tiny, text, tmp_path):
    words = ["finetune", tiny(), "--method=qlora", "--pp=2", "--data", text, "--steps=4"]
    words += ["--seq-len=48", "--device=cpu", "--threads=1", "-o", tmp_path / "out", "--json"]
    done = CliRunner().invoke(main, list(map(str, words)), catch_exceptions=False)
    assert done.exit_code == 0, done.stderr
    result = json.loads(done.stdout)
    assert result["loss_after"] < result["loss_before"]
    assert {name.split(".")[4] for name in stored(tmp_path / "out")} == {"0", "1"}
