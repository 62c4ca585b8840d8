"""Draw docs/speed.svg from the one-thread columns of docs/performance.md."""

from __future__ import annotations

import re
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"
_COLOURS = "#0072b2", "#e69f00"


def speedups(page: str) -> dict[str, dict[str, list[float]]]:
    """By table and model: the speed-up over the format's own runtime and over OpenVINO, or 0 where there is none."""
    tables = re.findall(r"^### ([^\n]* networks, [^\n]*)\n(.*?)(?=^#)", page, re.MULTILINE | re.DOTALL)
    return {
        title: {
            model: [0.0 if ratio == "-" else float(ratio) for ratio in ratios]
            for model, *ratios in re.findall(r"^\| (\w[^|]*) \| [\d.]+ \| ([\d.]+)†? \| ([\d.]+|-)", text, re.MULTILINE)
        }
        for title, text in tables
    }


def main() -> None:
    import matplotlib
    from matplotlib.figure import Figure

    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "lanewise", "font.size": 9})
    tables = speedups((DOCS / "performance.md").read_text(encoding="utf-8"))
    figure = Figure(figsize=(7, 12), layout="constrained")
    plots = figure.subplots(len(tables), sharex=True, height_ratios=list(map(len, tables.values())))
    for plot, (title, models) in zip(plots, tables.items(), strict=True):
        for peer, label in enumerate(("LiteRT or ONNX Runtime", "OpenVINO")):
            ratios = [pair[peer] for pair in models.values()]
            places = [row + 0.4 * peer - 0.2 for row in range(len(models))]
            bars = plot.barh(places, ratios, 0.4, color=_COLOURS[peer], label=label)
            plot.bar_label(bars, [f"{ratio:.2f}" if ratio else "" for ratio in ratios], padding=2, fontsize=7)
        plot.set_yticks(range(len(models)), list(models))
        plot.set_ylim(len(models) - 0.5, -0.5)
        plot.axvline(1, color="black", linewidth=0.8)
        plot.set_title(title, loc="left")
    plots[0].legend(title="Compared with", loc="upper right")
    plots[-1].set_xlabel("Speed-up of Lanewise on one thread; left of the line it is slower")
    figure.savefig(DOCS / "speed.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
