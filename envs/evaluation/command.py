"""`playshards evaluate`. Its imports wait until it runs, so that the other commands start without torch."""

import re
import sys
import time
from pathlib import Path
from typing import Any

import click

_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
_COUNT = click.IntRange(1)


def _part(_: click.Context, __: click.Parameter, text: str | None) -> tuple[int, int] | None:
    if text is not None and not re.fullmatch(r"\d+/\d+", text):
        raise click.BadParameter(f"{text!r} is not of the form I/N, such as 0/8")
    return None if text is None else (int(text.partition("/")[0]), int(text.partition("/")[2]))


def _cameras(_: click.Context, __: click.Parameter, text: str | None) -> list[str] | None:
    return None if text is None else [] if text == "none" else [name.strip() for name in text.split(",")]


def _options(_: click.Context, __: click.Parameter, pairs: tuple[str, ...]) -> dict[str, str]:
    options = dict(pair.split("=", 1) for pair in pairs if "=" in pair)
    if len(options) != len(pairs):
        raise click.BadParameter("give each as KEY=VALUE, and each key once")
    return options


@click.command("evaluate")
@click.argument("dataset")
@click.option("--policy", required=True, help="package.module:factory, or a server's ws://host:port.")
@click.option(
    "--policy-option", "policy_options", multiple=True, callback=_options, metavar="KEY=VALUE",
    help="A keyword for the factory, as text. May be repeated.",
)  # fmt: skip
@click.option("--chains", type=_COUNT, help="How many.  [default: 1000 for CALVIN, 100 for the play table]")
@click.option("--chains-file", type=_FILE, help="Read the chains from an eval_sequences.json.")
@click.option("--sentences", type=_FILE, help="Sentences by task or by chain.  [default: the dataset's]")
@click.option("--lang-folder", help="The annotation set with the embeddings.  [default: lang_annotations]")
@click.option("--processes", type=click.IntRange(0), default=1, help="Simulators; 0 runs one in this process")
@click.option("--batch-size", type=_COUNT, help="Rows per call of a batched policy.  [default: those ready]")
@click.option(
    "--out", type=click.Path(file_okay=False, path_type=Path),
    help="The folder for results. Name it again to resume.  [default: a new one]",
)  # fmt: skip
@click.option("--part", callback=_part, metavar="I/N", help="Do one of N shares, from 0.  [default: by rank]")
@click.option("--sequential", is_flag=True, help="Let chains affect each other, as CALVIN's script does.")
@click.option("--max-steps", type=_COUNT, default=360, help="Steps allowed for each task.")
@click.option("--max-chunk", type=_COUNT, help="Take at most this many actions of each chunk.")
@click.option("--actions", type=click.Choice(["relative", "absolute"]), help="[default: relative]")
@click.option("--cameras", callback=_cameras, metavar="A,B", help="Or 'none'.  [default: static,gripper]")
@click.option("--egl/--no-egl", "use_egl", default=None, help="The renderer.  [default: the dataset's]")
@click.option("--device", default="cpu", help="Where tensors for the policy go.")
@click.option("--seed", type=click.IntRange(0), default=0, help="Seeds the policy's randomness.")
@click.option("--videos", is_flag=True, help="Save a video of each failed task.")
@click.option("--timeout", type=float, default=600, help="Seconds that a simulator may stay silent.")
def evaluate_command(dataset: str, out: Path | None, **options: Any) -> None:
    """Score a policy on chains of five instructions, in the simulator that recorded DATASET."""
    # gym prints advice to migrate on import, which the user of this command cannot act on.
    sys.modules.setdefault("gym_notices", None)  # type: ignore[arg-type]
    sys.path.insert(0, str(Path.cwd()))  # as under `python -m`, for a policy in the user's folder
    from playshards import envs
    from playshards.envs.evaluation.report import summary

    try:
        evaluate = envs.evaluate
        from playshards.pipeline.ordering.ranks import resolve_rank

        if out is None and resolve_rank(*options["part"] or ())[1] == 1:
            out = Path(time.strftime("evaluation-%Y%m%d-%H%M%S"))
            click.echo(f"Results go to {out}. To resume this run, add --out {out}", err=True)
        report = evaluate(dataset, out=out, progress=True, **options)
    except (ImportError, RuntimeError) as error:
        # A simulator's or a server's error carries its traceback after the first line.
        raise click.ClickException(str(error).partition("\n\n")[0]) from error
    click.echo(summary(report))
