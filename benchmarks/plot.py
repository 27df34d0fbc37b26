"""The README's plot, from what `benchmarks.recipes` and `benchmarks.throughput` have saved."""

import json
from pathlib import Path
from typing import Any

import click
from matplotlib.figure import Figure

from benchmarks.recipes import PEERS
from benchmarks.throughput.loaders import LOADERS
from benchmarks.throughput.results import comparisons
from benchmarks.throughput.table import figure

Bars = dict[str, tuple[float, str]]  # each label's rate and role
COLOURS = {"ours": "#1f6fb4", "first epoch": "#8db8de", "peer": "#e08a2e", "yardstick": "#a0a4a8"}
TITLES = {
    "ACT": "ACT: a frame, 100 actions",
    "Diffusion": "Diffusion: two frames, 16 actions",
    "VLA": "VLA: a frame resized and jittered, 50 actions",
}
OURS = {"playshards, later epochs": "ours", "playshards, first epoch": "first epoch"}


def draw(panels: dict[str, Bars], path: Path) -> None:
    heights = [len(bars) for bars in panels.values()]
    picture = Figure(figsize=(8, 0.5 + 0.24 * (sum(heights) + 2 * len(heights))), layout="constrained")
    axes = picture.subplots(len(panels), squeeze=False, height_ratios=heights)[:, 0]
    for panel, (title, bars) in zip(axes, panels.items()):
        labels = sorted(bars, key=bars.__getitem__)
        rates, roles = zip(*map(bars.__getitem__, labels))
        drawn = panel.barh(labels, rates, color=[COLOURS[role] for role in roles])
        panel.bar_label(drawn, list(map(figure, rates)), padding=3)
        panel.set_title(title, fontsize=11, fontweight="bold", loc="left")
        panel.margins(x=0.12, y=0.02)
        panel.spines[["top", "right", "bottom"]].set_visible(False)
        panel.tick_params(length=0, labelbottom=False)
    axes[-1].set_xlabel("samples per second")
    picture.savefig(path, dpi=110)


def throughput_panels(results: dict[str, Any]) -> dict[str, Bars]:
    return {
        group.label: {LOADERS[name].label: (group.rate(name), LOADERS[name].role) for name in group.cells}
        for group in comparisons(results)[:2]
    }


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--recipes", type=click.File(), default="out/recipes.json")
@click.option("--throughput", type=click.File(), default="out/throughput/throughput.json")
@click.option("--out", type=Path, default="docs/images/throughput.png")
def main(recipes: Any, throughput: Any, out: Path) -> None:
    panels: dict[str, Bars] = {title: {} for title in TITLES.values()}
    for name, rate in json.load(recipes).items():
        recipe, _, label = name.partition(": ")
        if label in PEERS:
            panels[TITLES[recipe]][label] = rate, "peer"
        elif label in OURS:
            panels[TITLES[recipe]][label] = rate, OURS[label]
    title, bars = next(iter(throughput_panels(json.load(throughput)).items()))
    draw({name: own for name, own in panels.items() if own} | {f"CALVIN: {title}": bars}, out)


if __name__ == "__main__":
    main()
