"""The flags, and the checks of flags, that several commands share."""

import click

from playshards.shard_tools.limits import available_cores

jobs_option = click.option(
    "--jobs", type=click.IntRange(1), default=available_cores, help="Processes. [default: all cores]"
)


def parse_names(_: click.Context, __: click.Parameter, text: str | None) -> list[str] | None:
    if text == "none":
        return []
    if text is None:
        return None
    return [name.strip() for name in text.split(",") if name.strip()]


def is_given(flag: str) -> bool:
    return click.get_current_context().get_parameter_source(flag) != click.core.ParameterSource.DEFAULT


def refuse_given(flags: list[str], when: str) -> None:
    for flag in filter(is_given, flags):
        raise click.UsageError(f"--{flag.replace('_', '-')} has no effect {when}")
