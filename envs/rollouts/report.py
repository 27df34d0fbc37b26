"""Success per task, as a dict and as a JSON file."""

import hashlib
import json
import secrets
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

Report = dict[str, Any]


def digest(parts: Iterable[Any]) -> str:
    """A short name for texts and arrays of numbers, which tells one run or state from another."""
    total = hashlib.sha256()
    for part in parts:
        if isinstance(part, str):
            total.update(part.encode())
        else:
            total.update(np.asarray(part, "<f8").tobytes())
    return total.hexdigest()[:16]


def _tally(outcomes: list[dict[str, Any]]) -> dict[str, Any]:
    successes = sum(outcome["success"] for outcome in outcomes)
    rate = successes / len(outcomes) if outcomes else None
    return {"rollouts": len(outcomes), "successes": successes, "success_rate": rate}


def build_report(outcomes: list[dict[str, Any]], settings: dict[str, Any]) -> Report:
    outcomes = sorted(outcomes, key=lambda outcome: outcome["index"])
    tasks = sorted({outcome["task"] for outcome in outcomes})
    return {
        **_tally(outcomes),
        "complete": len(outcomes) == settings["starts"],
        "tasks": {task: _tally([each for each in outcomes if each["task"] == task]) for task in tasks},
        "settings": settings,
        "episodes": outcomes,
    }


def merge_reports(parts: Sequence[Report]) -> Report:
    """Join the reports of a run's ranks. Every rollout must be there exactly once."""
    settings = parts[0]["settings"]
    for part in parts:
        if part["settings"] != settings:
            raise ValueError(f"These reports come from different runs: {settings} and {part['settings']}")
    outcomes = [outcome for part in parts for outcome in part["episodes"]]
    distinct = len({outcome["index"] for outcome in outcomes})
    if not distinct == len(outcomes) == settings["starts"]:
        raise ValueError(
            f"The reports hold {distinct} of {settings['starts']} rollouts, {len(outcomes) - distinct} of "
            "them more than once. Give each rank's report exactly once."
        )
    return build_report(outcomes, settings)


def read_report(path: Path) -> Report:
    try:
        report = json.loads(path.read_text(encoding="utf-8"))
        return build_report(report["episodes"], report["settings"])
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{path} is not a rollout report ({type(error).__name__}: {error})") from error


def write_report(report: Report, path: Path) -> None:
    """Replace `path` in one step, so that a reader never sees half a report."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{secrets.token_hex(8)}")  # machines can share a process id
    draft.write_text(json.dumps(report, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")
    draft.replace(path)
