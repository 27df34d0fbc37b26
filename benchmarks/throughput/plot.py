"""Results as a picture: every loader in the first comparison, and WindowLoader's lead in each."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from benchmarks.throughput.loaders import LOADERS
from benchmarks.throughput.results import Comparison, comparisons
from benchmarks.throughput.table import figure
from benchmarks.throughput.workloads import WORKLOADS

_COLOURS = {"ours": "#1f6fb4", "peer": "#e08a2e", "yardstick": "#a0a4a8"}


def plot(results: dict[str, Any], path: Path) -> None:
    groups = comparisons(results)
    leads = [group for group in groups if group.ratio("loader", group.fastest_peer())]
    two_panels = len(leads) > 1
    picture = Figure(figsize=(12 if two_panels else 7.5, 4.4), dpi=130, layout="constrained")
    panels = picture.subplots(1, 1 + two_panels, squeeze=False, width_ratios=[3, 2][: 1 + two_panels])[0]
    _rates(panels[0], groups[0])
    if two_panels:
        _leads(panels[1], leads, groups[0])
    for panel in panels:
        panel.invert_yaxis()
        panel.margins(x=0.16, y=0.02)
        panel.spines[["top", "right"]].set_visible(False)
        panel.tick_params(axis="y", length=0)
    picture.savefig(path)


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


def _leads(panel: Any, groups: list[Comparison], first: Comparison) -> None:
    labels = [
        WORKLOADS[group.workload].label
        if group.condition == first.condition
        else f"{WORKLOADS[group.workload].label}\n{group.condition.label}"
        for group in groups
    ]
    ratios = [group.ratio("loader", group.fastest_peer()) for group in groups]
    bars = panel.barh(labels, ratios, color=_COLOURS["ours"])
    panel.bar_label(bars, [f"{ratio:.1f}x" for ratio in ratios], padding=3)
    panel.axvline(1, color=_COLOURS["peer"])
    panel.tick_params(axis="y", labelsize=8)
    panel.set_title("By workload and condition", fontsize=11, fontweight="bold")
    panel.set_xlabel("WindowLoader / fastest lossless peer")
