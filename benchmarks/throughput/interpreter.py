"""A Python environment that runs jobs: this one, or that of a peer whose dependencies clash with ours."""

import json
import os
import subprocess
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from benchmarks.throughput.job import Job

ROOT = Path(__file__).parents[2]
_DISTRIBUTIONS = {"lance": "pylance"}
_VERSIONS = """
import importlib.metadata as m, json
print(json.dumps({d.metadata["Name"].lower(): d.version for d in m.distributions() if d.metadata["Name"]}))
"""


class Interpreter:
    """Its runner starts with the first job. What that prints goes to `runner.log` in the work folder."""

    def __init__(self, python: str, preload: Sequence[str], work: Path) -> None:
        self._command = [python, "-m", "benchmarks.throughput.runner", *preload]
        self._log, self._work = work / "runner.log", work
        self._runner: subprocess.Popen[str] | None = None
        listing = subprocess.run([python, "-c", _VERSIONS], capture_output=True, text=True)
        if listing.returncode or not listing.stdout.startswith("{"):
            raise click.ClickException(f"{python} is not a working Python interpreter")
        self._versions: dict[str, str] = json.loads(listing.stdout)

    def versions(self, modules: Sequence[str]) -> dict[str, str | None]:
        """By the name to install; None where it is not installed."""
        names = [_DISTRIBUTIONS.get(module, module) for module in modules]
        return {name: self._versions.get(name) for name in names}

    def run(self, job: Job) -> dict[str, Any]:
        if self._runner is None:
            offline = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_CACHE": str(self._work / "huggingface")}
            with self._log.open("a") as log:
                self._runner = subprocess.Popen(
                    self._command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log,
                    text=True, cwd=ROOT, env=os.environ | offline,
                )  # fmt: skip
        assert self._runner.stdin and self._runner.stdout
        print(json.dumps(asdict(job)), file=self._runner.stdin, flush=True)
        result = json.loads(self._runner.stdout.readline() or '{"error": "its runner stopped"}')
        if "error" in result:
            raise click.ClickException(
                f"could not {job.action} {job.loader} on {job.workload_name}: {result['error']}\n"
                f"See {self._log}"
            )
        return result

    def close(self) -> None:
        if self._runner:
            self._runner.communicate()
