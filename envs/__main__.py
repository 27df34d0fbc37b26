"""The command line: python -m playshards.envs record | merge."""

import contextlib
import signal
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

from playshards import envs
from playshards.envs.rollouts.report import merge_reports, read_report, write_report


@contextlib.contextmanager
def _errors_as_messages() -> Iterator[None]:
    try:
        yield
    except (ImportError, OSError, RuntimeError, ValueError) as error:
        # A worker's error carries its traceback after the first line.
        raise click.ClickException(str(error).partition("\n")[0]) from error


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]


@click.group(context_settings={"show_default": True, "help_option_names": ["-h", "--help"]})
def main() -> None:
    """Record on the PyBullet play table, and merge rollout reports."""


@main.command()
@click.argument("dest", type=click.Path(file_okay=False, path_type=Path))
@click.option("--episodes", type=click.IntRange(1), default=2, help="Training episodes.")
@click.option("--validation-episodes", type=click.IntRange(0), default=1, help="Validation episodes.")
@click.option(
    "--frames", type=click.IntRange(1), default=300, help="Frames per episode; a task takes about 60."
)
@click.option("--cameras", default="static,gripper", help="Cameras to record, with depth, or 'none'.")
@click.option("--tasks", help="Comma-separated tasks to play.  [default: all]")
@click.option("--noise", type=click.FloatRange(0), default=0.1, help="Noise on the scripted actions.")
@click.option("--seed", type=click.IntRange(0), default=0, help="The same seed gives the same data.")
@click.option("--jobs", type=click.IntRange(1), default=1, help="Episodes to record at once.")
@click.option("--egl", "use_egl", is_flag=True, help="Render through EGL instead of on the CPU.")
def record(dest: Path, cameras: str, tasks: str | None, **options: Any) -> None:
    """Write scripted, annotated play to DEST/training and DEST/validation in CALVIN's npz layout."""
    # A scheduler's SIGTERM should clean up as Ctrl-C does.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with _errors_as_messages():
        annotations = envs.record(
            dest,
            cameras=[] if cameras == "none" else _names(cameras),
            tasks=None if tasks is None else _names(tasks),
            progress=True,
            **options,
        )
    for (split, count), episodes in zip(annotations.items(), ("episodes", "validation_episodes")):
        click.echo(f"{dest / split}: {options[episodes] * options['frames']} frames, {count} annotations")
        if not count:
            click.echo("No task was finished in so short an episode; raise --frames.", err=True)


@main.command()
@click.argument(
    "parts", nargs=-1, required=True, type=click.Path(exists=True, dir_okay=False, path_type=Path)
)
@click.option("--output", required=True, type=click.Path(dir_okay=False, path_type=Path), help="A new file.")
def merge(parts: tuple[Path, ...], output: Path) -> None:
    """Join the reports that the ranks of one run wrote."""
    if output.exists():
        raise click.ClickException(f"{output} already exists. Choose another name, or remove it.")
    with _errors_as_messages():
        report = merge_reports([read_report(part) for part in parts])
        write_report(report, output)
    click.echo(f"{output}: {report['successes']} of {report['rollouts']} rollouts succeeded")


if __name__ == "__main__":
    # gym prints advice to migrate on import, which the user of this command cannot act on.
    sys.modules["gym_notices"] = None  # type: ignore[assignment]
    main(prog_name="python -m playshards.envs")
