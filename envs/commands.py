"""`playshards evaluate`, `record` and `merge`. Their imports wait, so that other commands start quickly."""

import contextlib
import re
import secrets
import signal
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

from playshards import envs
from playshards.envs.rollouts.report import merge_reports, read_report, write_report
from playshards.shard_tools.errors import ShardError

_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
_COUNT = click.IntRange(1)


@contextlib.contextmanager
def _errors_as_messages() -> Iterator[None]:
    # gym prints advice to migrate on import, which the user of a command cannot act on.
    sys.modules.setdefault("gym_notices", None)  # type: ignore[arg-type]
    try:
        yield
    except (ImportError, OSError, RuntimeError, ShardError, ValueError) as error:
        # A simulator's or a server's error carries its traceback after an empty line.
        raise click.ClickException(str(error).partition("\n\n")[0]) from error


def _part(_: click.Context, __: click.Parameter, text: str | None) -> tuple[int, int] | None:
    if text is None:
        return None
    if not re.fullmatch(r"\d+/\d+", text):
        raise click.BadParameter(f"{text!r} is not of the form I/N, such as 0/8")
    index, count = text.split("/")
    return int(index), int(count)


def _names(_: click.Context, __: click.Parameter, text: str | None) -> list[str] | None:
    if text is None:
        return None
    if text == "none":
        return []
    return [name.strip() for name in text.split(",") if name.strip()]


def _options(_: click.Context, __: click.Parameter, pairs: tuple[str, ...]) -> dict[str, str]:
    options = dict(pair.split("=", 1) for pair in pairs if "=" in pair)
    if len(options) != len(pairs):
        raise click.BadParameter("give each as KEY=VALUE, and each key once")
    return options


@click.command("evaluate")
@click.argument("dataset")
@click.option("--policy", required=True, help="package.module:factory, or a server's ws://host:port.")
@click.option(
    "--policy-option",
    "policy_options",
    multiple=True,
    callback=_options,
    metavar="KEY=VALUE",
    help="A keyword for the factory, as text. May be repeated.",
)
@click.option("--chains", type=_COUNT, help="How many.  [default: 1000 for CALVIN, 100 for the play table]")
@click.option("--chains-file", type=_FILE, help="Read the chains from an eval_sequences.json.")
@click.option("--sentences", type=_FILE, help="Sentences by task or by chain.  [default: the dataset's]")
@click.option("--lang-folder", help="The annotation set with the embeddings.  [default: lang_annotations]")
@click.option("--processes", type=click.IntRange(0), default=1, help="Simulators; 0 runs one in this process")
@click.option("--batch-size", type=_COUNT, help="Rows per call of a batched policy.  [default: those ready]")
@click.option(
    "--out",
    type=click.Path(file_okay=False, path_type=Path),
    help="The folder for results.  [default: a new one]",
)
@click.option("--resume", is_flag=True, help="Go on with the unfinished run in --out, with the same weights.")
@click.option("--part", callback=_part, metavar="I/N", help="Do one of N shares, from 0.  [default: by rank]")
@click.option("--sequential", is_flag=True, help="Let chains affect each other, as CALVIN's script does.")
@click.option("--max-steps", type=_COUNT, default=360, help="Steps allowed for each task.")
@click.option("--max-chunk", type=_COUNT, help="Take at most this many actions of each chunk.")
@click.option("--actions", type=click.Choice(["relative", "absolute"]), help="[default: relative]")
@click.option("--cameras", callback=_names, metavar="A,B", help="Or 'none'.  [default: static,gripper]")
@click.option("--egl/--no-egl", "use_egl", default=None, help="The renderer.  [default: the dataset's]")
@click.option("--device", default="cpu", help="Where tensors for the policy go.")
@click.option("--seed", type=click.IntRange(0), default=0, help="Seeds the policy's randomness.")
@click.option("--videos", is_flag=True, help="Save a video of each failed task.")
@click.option("--timeout", type=float, default=600, help="Seconds that a simulator or the policy may hang.")
def evaluate_command(dataset: str, out: Path | None, **options: Any) -> None:
    """Score a policy on chains of five instructions, in the simulator that recorded DATASET."""
    sys.path.insert(0, str(Path.cwd()))  # as under `python -m`, for a policy in the user's folder
    with _errors_as_messages():
        evaluate = envs.evaluate
        from playshards.envs.evaluation.report import summary
        from playshards.pipeline.ordering.ranks import resolve_rank

        _, world_size = resolve_rank(*options["part"] or ())
        if out is None and world_size == 1 and not options["resume"]:
            # Runs that start in the same second must not share a folder.
            out = Path(f"evaluation-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}")
            click.echo(f"Results go to {out}. To resume this run, add --out {out} --resume", err=True)
        report = evaluate(dataset, out=out, progress=True, **options)
    click.echo(summary(report))


@click.command("record")
@click.argument("dest", type=click.Path(file_okay=False, path_type=Path))
@click.option("--episodes", type=_COUNT, default=2, help="Training episodes.")
@click.option("--validation-episodes", type=click.IntRange(0), default=1, help="Validation episodes.")
@click.option("--frames", type=_COUNT, default=300, help="Frames per episode; a task takes about 60.")
@click.option("--cameras", default="static,gripper", callback=_names, help="Each with depth, or 'none'.")
@click.option("--tasks", callback=_names, help="Comma-separated tasks to play.  [default: all]")
@click.option("--noise", type=click.FloatRange(0), default=0.1, help="Noise on the scripted actions.")
@click.option("--seed", type=click.IntRange(0), default=0, help="The same seed gives the same data.")
@click.option("--jobs", type=_COUNT, default=1, help="Episodes to record at once.")
@click.option("--egl", "use_egl", is_flag=True, help="Render through EGL instead of on the CPU.")
def record_command(dest: Path, **options: Any) -> None:
    """Record scripted play on the play table, as DEST/training and DEST/validation in CALVIN's layout."""
    # A scheduler's SIGTERM should clean up as Ctrl-C does.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with _errors_as_messages():
        annotations = envs.record(dest, progress=True, **options)
    for (split, count), episodes in zip(annotations.items(), ("episodes", "validation_episodes")):
        click.echo(f"{dest / split}: {options[episodes] * options['frames']} frames, {count} annotations")
        if not count:
            click.echo("No task was finished in so short an episode; raise --frames.", err=True)


@click.command("merge")
@click.argument("parts", nargs=-1, required=True, type=_FILE)
@click.option("--output", required=True, type=click.Path(dir_okay=False, path_type=Path), help="A new file.")
def merge_command(parts: tuple[Path, ...], output: Path) -> None:
    """Join the rollout reports that the ranks of one run wrote."""
    if output.exists():
        raise click.ClickException(f"{output} already exists. Choose another name, or remove it.")
    with _errors_as_messages():
        report = merge_reports([read_report(part) for part in parts])
        write_report(report, output)
    click.echo(f"{output}: {report['successes']} of {report['rollouts']} rollouts succeeded")


COMMANDS = [evaluate_command, record_command, merge_command]
