"""What the commands that launch another project's trainer share. It does not import torch."""

import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import click

from playshards.shard_tools.sizes import parse_size
from playshards.shard_tools.storage.locations import absolute_path


def _checked_size(_: click.Context, option: click.Parameter, size: str | None) -> str | None:
    if size is not None:
        parse_size(size, option.opts[0])
    return size


def _absolute(_: click.Context, __: click.Parameter, folder: str | None) -> str | None:
    """A checkpoint keeps the path, and may be resumed from another folder."""
    return folder and str(absolute_path(folder))


_SIZE: dict[str, Any] = {"metavar": "SIZE", "callback": _checked_size}
_FOLDER: dict[str, Any] = {"type": click.Path(file_okay=False), "callback": _absolute}
_OPTIONS = (
    click.option(
        "--fps", type=float, help="The rate of data that records none, or else the one to train at."
    ),
    click.option(
        "--cache-dir", help="Where converted sources lie. [default: ~/.cache/playshards/converted]", **_FOLDER
    ),
    click.option("--decoded-bytes", help="A rank's own memory for decoded frames, such as 8GiB.", **_SIZE),
    click.option(
        "--frame-cache-bytes", help="The most that the machine's frame cache may take. 0 is off.", **_SIZE
    ),
    click.option("--frame-cache-dir", help="Keep the frame cache here, from run to run.", **_FOLDER),
)


def data_options(command: Callable[..., None]) -> Callable[..., None]:
    """Adds the options for finding and loading the data. Each is None unless it is given."""
    for option in reversed(_OPTIONS):
        command = option(command)
    return command


@contextmanager
def foreign_tracebacks() -> Iterator[None]:
    """Shows the trainer's and the policy's errors whole. The command line would cut them to one line."""
    try:
        yield
    except (OSError, ValueError) as error:
        *_, (frame, _line) = traceback.walk_tb(error.__traceback__)
        if frame.f_globals["__name__"].startswith("playshards."):
            raise
        traceback.print_exc()
        sys.exit(1)
