"""Results as a picture: a panel for each of the first two comparisons."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from benchmarks.throughput.loaders import LOADERS
from benchmarks.throughput.results import Comparison, comparisons
from benchmarks.throughput.table import figure

_COLOURS = {"ours": "#1f6fb4", "peer": "#e08a2e", "yardstick": "#a0a4a8"}


def plot(results: dict[str, Any], path: Path) -> None:
    groups = comparisons(results)[:2]
    picture = Figure(
        figsize=(8, 1 + 0.3 * sum(len(group.cells) + 2 for group in groups)), layout="constrained"
    )
    heights = [len(group.cells) for group in groups]
    for panel, group in zip(
        picture.subplots(len(groups), squeeze=False, height_ratios=heights)[:, 0], groups
    ):
        _rates(panel, group)
        panel.invert_yaxis()
        panel.margins(x=0.16, y=0.02)
        panel.spines[["top", "right"]].set_visible(False)
        panel.tick_params(axis="y", length=0)
    picture.savefig(path, dpi=110)


def _rates(panel: Any, group: Comparison) -> None:
    names = sorted(group.cells, key=group.rate, reverse=True)
    colours = [_COLOURS[LOADERS[name].role] for name in names]
    bars = panel.barh([LOADERS[name].label for name in names], list(map(group.rate, names)), color=colours)
    panel.bar_label(bars, [figure(group.rate(name)) for name in names], padding=3)
    panel.set_title(group.label, fontsize=11, fontweight="bold")
    panel.set_xlabel("windows per second")
    legend = {"ours": "playshards", "peer": "peers", "yardstick": "yardsticks"}
    examples = {legend[LOADERS[name].role]: bar for name, bar in zip(names, bars)}
    panel.legend(examples.values(), examples, loc="lower right", frameon=False)
