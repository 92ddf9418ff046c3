"""The gate's outcome for people and for CI: sentences, JSON, Markdown and JUnit XML."""

from collections.abc import Iterator, Sequence
from typing import Any
from xml.etree import ElementTree

from quantkit.errors import QuantkitError
from quantkit.evaluation.comparison import Finding
from quantkit.evaluation.markup import block, code, printable, table
from quantkit.evaluation.outcome import Outcome, TaskOutcome
from quantkit.evaluation.reading import read_kl
from quantkit.evaluation.tasks.results import count_flips, first_flips
from quantkit.formats.paths import shorten_paths

_ACCEPT = "If that is intended, accept it with --update."
_MOST_FLIPS = 20


def _figures(finding: Finding) -> list[str]:
    """Its value before and after, the change, the tolerance and the noise."""
    form = ".2%" if finding.unit == "points" else ".3f" if finding.before >= 1 else ".5f"

    def amount(value: float, sign: str = "") -> str:
        if finding.unit == "points":
            return f"{100 * value:{sign}.2f} points"
        return f"{value:{sign}.2%}" if finding.unit else f"{value:{sign}.5f}"

    allowed = amount(finding.tolerance), amount(finding.noise)
    return [
        f"{finding.before:{form}}",
        f"{finding.after:{form}}",
        amount(finding.change, "+"),
        *allowed,
    ]


def _sentence(finding: Finding) -> str:
    before, after, change, tolerance, noise = _figures(finding)
    return (
        f"{'Held' if finding.held else 'Worse'}: {finding.name} {after} against {before}, "
        f"a change of {change} (tolerance {tolerance}, noise {noise})."
    )


def _task_sentence(task: TaskOutcome) -> str:
    if task.finding is None:
        return (
            f"Not tested: {task.metric.name} {task.metric.value:.4f} against {task.baseline:.4f}."
        )
    if task.flips is None:
        return _sentence(task.finding)
    lost, gained = count_flips(task.flips)
    flipped = f"Of {task.metric.examples:,} answers, {lost:,} turned wrong and {gained:,} right."
    return f"{_sentence(task.finding)} {flipped}"


def _other_failures(outcome: Outcome) -> list[str]:
    lines = [f"Worse: {outcome.fault}"] if outcome.fault else []
    return lines + [f"Changed: {change} {_ACCEPT}" for change in outcome.changes]


def sentences(outcome: Outcome) -> list[str]:
    """A line for each test, and one on how to read the KL."""
    on_text = [_sentence(x) for x in (outcome.perplexity, outcome.kl, outcome.top1) if x]
    on_text += [read_kl(outcome.kl.after)] if outcome.kl else []
    return [*on_text, *map(_task_sentence, outcome.tasks), *_other_failures(outcome)]


def _finding_json(finding: Finding) -> dict[str, Any]:
    figures = {key: getattr(finding, key) for key in ("held", "change", "tolerance", "noise")}
    return {"value": finding.after, "baseline": finding.before, **figures, "unit": finding.unit}


def as_json(outcome: Outcome) -> dict[str, Any]:
    result: dict[str, Any] = {"status": "held" if outcome.held else "worse"}
    if found := outcome.perplexity:
        result |= {"perplexity": found.after, "baseline_perplexity": found.before}
        result |= {"change": found.change, "noise": found.noise, "tolerance": found.tolerance}
        result["tokens"] = outcome.tokens
    for name, found in ("kl", outcome.kl), ("top1", outcome.top1):
        if found:
            result |= {name: found.after, f"baseline_{name}": found.before}
    if outcome.kl:
        result["kl_reading"] = read_kl(outcome.kl.after)
    result["tests"] = {each.name: _finding_json(each) for each in outcome.findings}
    if outcome.tasks:
        result["tasks"] = [x.metric.report(x.baseline, x.flips) for x in outcome.tasks]
    result["worst_windows"] = [{"window": x.number, "start": x.start} for x in outcome.worst]
    return (
        result | {"changes": outcome.changes} | ({"reason": outcome.fault} if outcome.fault else {})
    )


def _worst_table(outcome: Outcome) -> str:
    with_kl = ["Baseline KL", "KL"] if outcome.kl else []
    rows = [["Worst windows", "Baseline loss", "Loss", "Change", *with_kl, "Start"]]
    for window in outcome.worst:
        old, new = window.before, window.after
        figures = [f"{old.loss:.4f}", f"{new.loss:.4f}", f"{new.loss - old.loss:+.4f}"]
        figures += [f"{old.kl:.5f}", f"{new.kl:.5f}"] if with_kl else []
        rows.append([str(window.number), *figures, code(window.start)])
    return table("r" * (len(rows[0]) - 1) + "l", rows)


def _sections(outcome: Outcome) -> Iterator[str]:
    if found := outcome.perplexity:
        heads = ["Baseline perplexity", "Perplexity", "Change", "Tolerance", "Noise"]
        sizes = f"{outcome.windows:,}", f"{outcome.tokens:,}"
        yield table("r" * 7, [[*heads, "Windows", "Tokens"], [*_figures(found), *sizes]])
    if outcome.kl or outcome.tasks:
        rows = [["Test", "Outcome", "Baseline", "Model", "Change", "Tolerance", "Noise"]]
        for each in outcome.findings:
            rows.append([code(each.name), "held" if each.held else "**worse**", *_figures(each)])
        for task in (task for task in outcome.tasks if not task.finding):
            values = f"{task.baseline:.4f}", f"{task.metric.value:.4f}"
            rows.append([code(task.metric.name), "not tested", *values, "", "", ""])
        yield table("llrrrrr", rows)
    if outcome.kl:
        yield read_kl(outcome.kl.after)
    yield from map(block, _other_failures(outcome))
    if outcome.worst:
        yield _worst_table(outcome)
    if flips := first_flips([(x.metric, x.flips) for x in outcome.tasks], _MOST_FLIPS):
        rows = [["Flipped answers", "Example", "Now", "Prompt", "Answer", "Expected"]]
        for name, flip in flips:
            texts = map(code, (flip.prompt, flip.answer, flip.expected))
            rows.append([code(name), str(flip.example), flip.now, *texts])
        yield table("lrllll", rows)


def _warnings(warnings: Sequence[str]) -> str:
    return "\n".join(f"Warning: {text}" for text in warnings)


def markdown(model: str, outcome: Outcome | QuantkitError, warnings: Sequence[str]) -> str:
    if isinstance(outcome, QuantkitError):
        verdict, sections = "is not comparable", [block(str(outcome))]
    else:
        as_good = not outcome.fault and all(each.held for each in outcome.findings)
        verdict = "held" if outcome.held else "has changed" if as_good else "is worse"
        sections = list(_sections(outcome))
    sections += [block(_warnings(warnings))] if warnings else []
    title = f"### quantkit check: {code(model)} {verdict}"
    return shorten_paths("\n\n".join([title, *sections])) + "\n"


def junit(model: str, outcome: Outcome | QuantkitError, warnings: Sequence[str]) -> str:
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
    else:
        summary, details = "\n".join(sentences(outcome)), markdown(model, outcome, ())
        if outcome.held:
            ElementTree.SubElement(case, "system-out").text = f"{summary}\n\n{details}"
        else:
            ElementTree.SubElement(case, "failure", message=summary).text = details
    if warnings:
        ElementTree.SubElement(case, "system-err").text = _warnings(warnings)
    for element in case.iter():
        element.text = element.text and shorten_paths(element.text)
        element.attrib = {key: shorten_paths(value) for key, value in element.items()}
    ElementTree.indent(root)
    document = printable(ElementTree.tostring(root, "unicode"))
    return f'<?xml version="1.0" encoding="utf-8"?>\n{document}\n'
