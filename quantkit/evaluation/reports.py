"""The gate's outcome for people and for CI: a sentence, Markdown and JUnit XML."""

import math
from xml.etree import ElementTree

from quantkit.errors import QuantkitError
from quantkit.evaluation.gate import Outcome

_WORST_WINDOWS = 5


def sentence(outcome: Outcome) -> str:
    return (
        f"{'Held' if outcome.held else 'Worse'}: perplexity {outcome.perplexity:.3f} against "
        f"{outcome.baseline_perplexity:.3f}, a change of {outcome.change:+.2%} "
        f"(tolerance {outcome.tolerance:.2%}, noise {outcome.noise:.2%})."
    )


def _worst(outcome: Outcome) -> list[tuple[int, float, float]]:
    """The windows whose loss rose most, numbered from 1."""
    rows = [(i, old, new) for i, (old, new) in enumerate(outcome.losses, 1) if not new <= old]
    rows.sort(key=lambda row: -math.inf if math.isnan(row[2]) else row[1] - row[2])
    return rows[:_WORST_WINDOWS]


def markdown(model: str, outcome: Outcome | QuantkitError) -> str:
    if isinstance(outcome, QuantkitError):
        return f"### quantkit check: `{model}` is not comparable\n\n{outcome}\n"
    lines = [
        f"### quantkit check: `{model}` {'held' if outcome.held else 'is worse'}",
        "",
        "| Baseline perplexity | Perplexity | Change | Tolerance | Noise | Windows | Tokens |",
        "|---:|---:|---:|---:|---:|---:|---:|",
        f"| {outcome.baseline_perplexity:.3f} | {outcome.perplexity:.3f} | {outcome.change:+.2%} "
        f"| {outcome.tolerance:.2%} | {outcome.noise:.2%} | {len(outcome.losses):,} "
        f"| {outcome.tokens:,} |",
    ]
    if worst := _worst(outcome):
        lines += ["", "| Worst windows | Baseline loss | Loss | Change |", "|---:|---:|---:|---:|"]
        lines += [f"| {i} | {old:.4f} | {new:.4f} | {new - old:+.4f} |" for i, old, new in worst]
    return "\n".join(lines) + "\n"


def junit(model: str, outcome: Outcome | QuantkitError) -> str:
    """One test case: it fails when the model is worse, and errs when it is not comparable."""
    counts = {
        "tests": "1",
        "failures": str(int(isinstance(outcome, Outcome) and not outcome.held)),
        "errors": str(int(isinstance(outcome, QuantkitError))),
    }
    root = ElementTree.Element("testsuites", counts)
    suite = ElementTree.SubElement(root, "testsuite", counts, name="quantkit check")
    case = ElementTree.SubElement(suite, "testcase", classname="quantkit.check", name=model)
    if isinstance(outcome, QuantkitError):
        ElementTree.SubElement(case, "error", message=str(outcome))
    elif outcome.held:
        ElementTree.SubElement(case, "system-out").text = sentence(outcome)
    else:
        failure = ElementTree.SubElement(case, "failure", message=sentence(outcome))
        failure.text = markdown(model, outcome)
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{ElementTree.tostring(root, "unicode")}\n'
