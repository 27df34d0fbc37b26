"""The `playshards` command."""

import re
import time
from pathlib import Path
from typing import Any

import click

from playshards.shard_tools.codecs.lossless import PROFILES
from playshards.shard_tools.commands.cache import cache_command
from playshards.shard_tools.commands.check import check_command
from playshards.shard_tools.commands.exclude import exclude_command
from playshards.shard_tools.commands.export import export_command
from playshards.shard_tools.commands.info import info_command
from playshards.shard_tools.commands.options import is_given, jobs_option, parse_names
from playshards.shard_tools.commands.preview import preview_command
from playshards.shard_tools.commands.verification import verify
from playshards.shard_tools.conversion.backends import BACKENDS
from playshards.shard_tools.conversion.convert import convert
from playshards.shard_tools.conversion.report import left_out_lines
from playshards.shard_tools.editing.annotation_sets import annotate_from_files
from playshards.shard_tools.errors import ShardError, counted
from playshards.shard_tools.sizes import describe_size
from playshards.shard_tools.sources.source import NPZ_LAYOUTS
from playshards.shard_tools.storage.locations import shown


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise
        except (ShardError, OSError, ValueError) as error:
            raise click.ClickException(str(error)) from None


def _parse_part(_: click.Context, __: click.Parameter, text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"(\d+)/(\d+)", text.strip())):
        raise click.BadParameter(f"{text!r} is not of the form I/N, such as 0/8")
    return int(match[1]), int(match[2])


def _parse_pairs(_: click.Context, param: click.Parameter, texts: tuple[str, ...]) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for text in texts:
        name, _equals, value = text.rpartition("=")
        if not name or not value:
            raise click.BadParameter(f"{text!r} is not of the form {param.metavar}")
        if pairs.setdefault(name, value) != value:
            raise click.BadParameter(f"{name} is given twice, as {pairs[name]} and as {value}")
    return pairs


_npz_layout = click.option(
    "--npz-layout",
    type=click.Choice(NPZ_LAYOUTS),
    default="auto",
    help="auto cuts npz files at the resets they mark; whole takes each file as one episode; "
    "stacked reads arrays as (episodes, time, ...).",
)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
@click.version_option(package_name="playshards")
def main() -> None:
    """Convert robot datasets to shards, and look after them. DEST may be an fsspec URL."""


@main.command("convert")
@click.argument("source")
@click.argument("dest")
@click.option("--fields", callback=parse_names, metavar="A,B", help="Keep only these fields.")
@click.option("--episodes", metavar="0,3,5-9", help="Keep only these episodes, counted from 0.")
@click.option(
    "--codec",
    multiple=True,
    callback=_parse_pairs,
    metavar="FIELD=lossless|jpeg[:QUALITY]|source",
    help="How to store a field. [default: source for compressed cameras, else lossless]",
)
@click.option("--resize", multiple=True, callback=_parse_pairs, metavar="FIELD=HxW", help="Resize a camera.")
@click.option("--profile", type=click.Choice(PROFILES), help="Decode faster, or store less. [default: fast]")
@_npz_layout
@click.option("--cameras", callback=parse_names, metavar="A,B|none", help="The cameras that windows hold.")
@click.option("--state", callback=parse_names, metavar="A,B|none", help="The fields that form the state.")
@click.option("--action", callback=parse_names, metavar="A,B|none", help="The fields that form the action.")
@click.option("--sentences", metavar="NAME|none", help="The text that holds the sentences.")
@click.option(
    "--channels",
    multiple=True,
    callback=_parse_pairs,
    metavar="FIELD=rgb|bgr",
    help="The order of a camera's colours in the source.",
)
@click.option("--fps", type=float, help="The frames a second that were recorded. Nothing is resampled.")
@click.option("--relative-actions", is_flag=True, help="State that the action holds deltas.")
@click.option("--absolute-actions", is_flag=True, help="State that the action holds targets.")
@click.option(
    "--pixel-range",
    multiple=True,
    callback=_parse_pairs,
    metavar="FIELD=BLACK:WHITE",
    help="The range of a float camera, such as -1:1.",
)
@jobs_option
@click.option("--part", default="0/1", callback=_parse_part, metavar="I/N", help="Do share I of N, from 0.")
@click.option("--backend", type=click.Choice(BACKENDS), default="local", help="Ray uses RAY_ADDRESS.")
@click.option("--language-only", is_flag=True, help="Keep only the annotated frames.")
@click.option("--skip-bad-frames", is_flag=True, help="Convert around bad frames, and list them.")
@click.option("--overwrite", is_flag=True, help="Replace a conversion of other data or with other options.")
@click.option("--append", is_flag=True, help="Add the episodes that DEST does not hold yet.")
def convert_command(
    source: str, dest: str, relative_actions: bool, absolute_actions: bool, **options: Any
) -> None:
    """Convert a dataset of any known format. Run it again to carry on or to repair.

    To state the rate, the kind of actions or a camera's range of finished shards, give them as both SOURCE
    and DEST.
    """
    began = time.monotonic()
    if relative_actions and absolute_actions:
        raise click.UsageError("give --relative-actions or --absolute-actions, not both")
    if relative_actions or absolute_actions:
        options["relative_actions"] = relative_actions
    if options["backend"] == "ray" and not is_given("jobs"):
        options["jobs"] = 1
    options["channels"] = options["channels"] or None
    if options["sentences"] == "none":
        options["sentences"] = ""
    for report in convert(source, dest, progress=True, **options):
        state = "waiting for other parts"
        if report.finished:
            state = describe_size(report.stored_bytes)
        click.echo(
            f"{report.destination}: {counted(report.frames, 'frame')} in {counted(report.shards, 'shard')} "
            f"({report.shards_written:,} written now), {state}"
        )
        for line in (*report.chosen, *report.meaning, *report.notes, *left_out_lines(report.left_out)):
            click.echo(f"  {line}")
    click.echo(f"took {time.monotonic() - began:.1f} s")


@main.command("verify")
@click.argument("dest")
@click.argument("source", required=False)
@click.option("--source", "source_option", metavar="SOURCE", help="The same as the second argument.")
@_npz_layout
@jobs_option
def verify_command(dest: str, source: str | None, source_option: str | None, **options: Any) -> None:
    """Check every checksum. Given the SOURCE, also compare every frame with it."""
    if source and source_option and source != source_option:
        raise click.BadParameter("give SOURCE or --source, not both")
    source = source or source_option
    faults = verify(dest, source, progress=True, **options)
    remarks = [f"  {line}" for line in dict.fromkeys([*faults.gaps, *faults.notes])]
    if faults:
        raise ShardError("\n".join([*faults, *remarks]))
    if faults.gaps:
        verdict = ", and what both sides hold agrees. But the shards are not a plain copy of the source:"
    elif source:
        verdict = ", and every frame equals the source"
    else:
        verdict = "; no source was compared"
    click.echo("\n".join([f"every file is intact{verdict}", *remarks]))


@main.command("annotate")
@click.argument("dest")
@click.argument("annotations", type=click.Path(exists=True, path_type=Path))
@click.option("--name", help="The set's name. [default: that of its lang_* folder]")
@click.option("--replace", is_flag=True, help="Replace a set of that name.")
@click.option("--append", is_flag=True, help="Add to a set of that name.")
def annotate_command(dest: str, annotations: Path, name: str | None, replace: bool, append: bool) -> None:
    """Add a lang_* folder or an auto_lang_ann.npy to one split, without rewriting a shard."""
    name = annotate_from_files(dest, annotations, name, replace, append)
    click.echo(f"{shown(dest)} now has the annotation set {name}")


for _command in (
    cache_command,
    check_command,
    exclude_command,
    export_command,
    info_command,
    preview_command,
):
    main.add_command(_command)
