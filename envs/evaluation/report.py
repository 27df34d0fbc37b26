"""The score of a set of episodes, as a dict and as text."""

import math
import statistics
from collections import Counter
from collections.abc import Iterable
from typing import Any

Report = dict[str, Any]


def build_report(finished: Iterable[dict[str, Any]], settings: dict[str, Any]) -> Report:
    episodes = sorted(finished, key=lambda episode: episode["index"])
    lengths = [episode["solved"] for episode in episodes]
    longest = max((len(episode["tasks"]) for episode in episodes), default=0)
    attempts = Counter(task for each in episodes for task in each["tasks"][: each["solved"] + 1])
    successes = Counter(task for each in episodes for task in each["tasks"][: each["solved"]])
    return {
        "chains": len(episodes),
        "complete": len(episodes) == settings["chains"],
        "average_length": statistics.fmean(lengths) if lengths else None,
        "confidence_interval": _interval(lengths, longest),
        "reached": {
            str(count): statistics.fmean(length >= count for length in lengths)
            for count in range(1, longest + 1)
        },
        "tasks": {
            task: {"attempts": tried, "successes": successes[task], "success_rate": successes[task] / tried}
            for task, tried in sorted(attempts.items())
        },
        "renderer": " and ".join(sorted({episode["renderer"] for episode in episodes})),
        "simulator": settings["simulator"],
        "settings": settings,
        "episodes": episodes,
    }


def _interval(lengths: list[int], longest: int) -> list[float] | None:
    """95% for the mean, by the normal approximation."""
    if len(lengths) < 2:
        return None
    mean, margin = statistics.fmean(lengths), 1.96 * statistics.stdev(lengths) / math.sqrt(len(lengths))
    return [max(0.0, mean - margin), min(float(longest), mean + margin)]


def summary(report: Report) -> str:
    total = report["settings"]["chains"]
    if not report["complete"]:
        return (
            f"{report['chains']} of {total} chains are done. The part that finishes last writes the report."
        )
    interval = report["confidence_interval"]
    lines = [
        f"{task:<26}{each['successes']:>5} of {each['attempts']:<5}{each['success_rate']:>7.1%}"
        for task, each in report["tasks"].items()
    ]
    order = "sequential" if report["settings"]["sequential"] else "isolated"
    lines += [
        "",
        f"Chains: {total}, {order}. Simulator: {report['simulator']}. Renderer: {report['renderer']}.",
        "Tasks in a row: " + "  ".join(f"{count}: {share:.1%}" for count, share in report["reached"].items()),
        f"Average length: {report['average_length']:.3f}"
        + (f" (95% confidence interval {interval[0]:.3f} to {interval[1]:.3f})" if interval else ""),
    ]
    return "\n".join(lines)
