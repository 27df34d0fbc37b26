"""An evaluation's results: their folder, and their score as a dict and as text.

Every file appears in one step and no two chains share one, so parts need no lock and a kill loses nothing.
"""

import json
import math
import statistics
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from playshards.envs.rollouts.report import Report, write_report

SETTINGS = "evaluation.json"
CHAINS = "chains"
VIDEOS = "videos"
REPORT = "report.json"

Episode = dict[str, Any]  # how one chain went


class Results:
    """Opens a folder for a run with `settings`. It must be new to us, or hold a run with the same ones."""

    def __init__(self, folder: Path, settings: dict[str, Any]) -> None:
        self._folder = folder.absolute()
        self._sequential = settings["sequential"]
        folder.mkdir(parents=True, exist_ok=True)
        # Looked for before the settings, which another part writes first.
        taken = [name for name in (CHAINS, VIDEOS, REPORT) if (folder / name).exists()]
        if (folder / SETTINGS).exists():
            earlier = _read(folder / SETTINGS)
            changed = [key for key in settings if earlier.get(key) != settings[key]]
            if changed:
                changes = "; ".join(f"{k} was {earlier.get(k)!r}, not {settings[k]!r}" for k in changed)
                raise ValueError(f"{folder} holds another run ({changes}). Choose another folder.")
        elif taken:
            raise FileExistsError(f"{folder / taken[0]} is not from an evaluation. Choose another folder.")
        else:
            write_report(settings, folder / SETTINGS)

    def video_folder(self) -> Path:
        (self._folder / VIDEOS).mkdir(exist_ok=True)
        return self._folder / VIDEOS

    def episodes(self, numbers: range) -> list[Episode]:
        """The saved results among these chains."""
        return [_read(path) for path in map(self._path, numbers) if path.exists()]

    def kept_episodes(self, share: range, resume: bool) -> list[Episode]:
        """The saved results of a part's chains, if the run may keep them.

        The settings do not show new weights behind the same policy name, so only the user can say that.
        """
        if share and (self._folder / REPORT).exists():
            raise ValueError(
                f"{self._folder} holds a finished run, whose score is in {REPORT}. "
                "To evaluate again, choose another folder."
            )
        kept = self.episodes(share)
        if kept and self._sequential and len(kept) < len(share):
            raise ValueError(
                f"{self._folder} holds an unfinished sequential run. It cannot resume, since each chain "
                "depends on the simulator as those before it left it. Choose another folder."
            )
        if kept and not resume:
            raise ValueError(
                f"{self._folder} holds an unfinished run. If the policy has the same weights as then, add "
                "--resume (resume=True in Python) to go on. Otherwise choose another folder."
            )
        return kept

    def save(self, episode: Episode) -> None:
        write_report(episode, self._path(episode["index"]))

    def publish(self, report: Report) -> None:
        write_report(report, self._folder / REPORT)

    def _path(self, number: int) -> Path:
        return self._folder / CHAINS / f"{number:05d}.json"


def _read(path: Path) -> dict[str, Any]:
    try:
        return {**json.loads(path.read_bytes())}
    except (TypeError, ValueError) as error:
        raise ValueError(f"{path} is damaged or not ours ({error}). Move it away and run again.") from None


def build_report(finished: Iterable[Episode], settings: dict[str, Any]) -> Report:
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
        "reached": {str(n): statistics.fmean(own >= n for own in lengths) for n in range(1, longest + 1)},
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
    mean = statistics.fmean(lengths)
    margin = 1.96 * statistics.stdev(lengths) / math.sqrt(len(lengths))
    return [max(0.0, mean - margin), min(float(longest), mean + margin)]


def summary(report: Report) -> str:
    total = report["settings"]["chains"]
    if not report["complete"]:
        return f"{report['chains']} of {total} chains are done. The last part to finish writes the report."
    interval = report["confidence_interval"]
    lines = [
        f"{task:<26}{each['successes']:>5} of {each['attempts']:<5}{each['success_rate']:>7.1%}"
        for task, each in report["tasks"].items()
    ]
    order = "sequential" if report["settings"]["sequential"] else "isolated"
    reached = "  ".join(f"{count}: {share:.1%}" for count, share in report["reached"].items())
    score = f"Average length: {report['average_length']:.3f}"
    if interval:
        score += f" (95% confidence interval {interval[0]:.3f} to {interval[1]:.3f})"
    lines += [
        "",
        f"Chains: {total}, {order}. Simulator: {report['simulator']}. Renderer: {report['renderer']}.",
        f"Tasks in a row: {reached}",
        score,
    ]
    return "\n".join(lines)
