"""A run's folder: its settings, one file for each finished chain, and the report.

Every file appears in one step and no two chains share one, so parts need no lock and a kill loses nothing.
"""

import json
from pathlib import Path
from typing import Any

from playshards.envs.rollouts.report import write_report

SETTINGS, CHAINS, VIDEOS, REPORT = "evaluation.json", "chains", "videos", "report.json"


class Results:
    """Opens a folder for a run with `settings`. It must be new to us, or hold that same run."""

    def __init__(self, folder: Path, settings: dict[str, Any]) -> None:
        self._folder, self._count = folder.absolute(), settings["chains"]
        folder.mkdir(parents=True, exist_ok=True)
        # Looked for before the settings, which another part writes first.
        taken = [name for name in (CHAINS, VIDEOS, REPORT) if (folder / name).exists()]
        if (folder / SETTINGS).exists():
            earlier = _read(folder / SETTINGS)
            if changed := [key for key in settings if earlier.get(key) != settings[key]]:
                changes = "; ".join(
                    f"{key} was {earlier.get(key)!r}, not {settings[key]!r}" for key in changed
                )
                raise ValueError(f"{folder} holds another run ({changes}). Choose another folder.")
        elif taken:
            raise FileExistsError(f"{folder / taken[0]} is not from an evaluation. Choose another folder.")
        else:
            write_report(settings, folder / SETTINGS)

    def video_folder(self) -> Path:
        (self._folder / VIDEOS).mkdir(exist_ok=True)
        return self._folder / VIDEOS

    def episodes(self) -> dict[int, dict[str, Any]]:
        paths = {number: self._path(number) for number in range(self._count)}
        return {number: _read(path) for number, path in paths.items() if path.exists()}

    def save(self, episode: dict[str, Any]) -> None:
        write_report(episode, self._path(episode["index"]))

    def publish(self, report: dict[str, Any]) -> None:
        write_report(report, self._folder / REPORT)

    def _path(self, number: int) -> Path:
        return self._folder / CHAINS / f"{number:05d}.json"


def _read(path: Path) -> dict[str, Any]:
    try:
        return {**json.loads(path.read_bytes())}
    except (TypeError, ValueError) as error:
        raise ValueError(f"{path} is damaged or not ours ({error}). Move it away and run again.") from None
