"""Draw the rates that `speed.py --json` wrote, with a row of panels for each file."""

import json
from pathlib import Path

import matplotlib
from arguments import script_parser
from matplotlib.figure import Figure

_OURS, _OTHERS = "#1f6feb", "#aab2bb"


def draw(models: dict[str, dict[str, dict[str, float]]]) -> Figure:
    """`models` has tokens a second by model, runtime and case."""
    figure = Figure((9, 1.7 * len(models) + 0.3), layout="constrained")
    rows = figure.subfigures(len(models), squeeze=False)[:, 0]
    for row, (model, rates) in zip(rows, models.items(), strict=True):
        row.suptitle(f"{model}, tokens a second", x=0.01, ha="left", weight="bold")
        cases, colours = rates["quantkit"], [_OURS if x == "quantkit" else _OTHERS for x in rates]
        panels = row.subplots(1, len(cases), sharey=True, squeeze=False)[0]
        for panel, case in zip(panels, cases, strict=True):
            bars = panel.barh(list(rates), [found[case] for found in rates.values()], color=colours)
            panel.bar_label(bars, fmt=lambda x: f"{x:,.{int(x < 100)}f}", padding=2)
            panel.set_title(case, loc="left", size="medium")
            panel.set_xticks([])
            panel.margins(x=0.25)
            panel.tick_params(length=0)
            panel.spines[:].set_visible(False)
        panels[0].invert_yaxis()
    return figure


def main() -> None:
    parser = script_parser(__doc__)
    parser.add_argument("results", nargs="+", type=Path, help="each is named for its model")
    parser.add_argument("-o", "--out", type=Path, required=True)
    args = parser.parse_args()
    models = {path.stem: json.loads(path.read_text())["rates"] for path in args.results}
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        draw(models).savefig(args.out)


if __name__ == "__main__":
    main()
