"""`playshards lerobot-train`. LeRobot and torch are imported only once it runs."""

from typing import Any

import click

from playshards.shard_tools.sizes import parse_size
from playshards.shard_tools.storage.locations import absolute_path


@click.command("lerobot-train", context_settings={"ignore_unknown_options": True})
@click.option("--resize", metavar="HxW", help="Resize every camera as it is decoded.")
@click.option("--decoded-bytes", metavar="SIZE", help="Memory per rank for decoded frames, such as 8GiB.")
@click.option("--fps", type=float, help="The frame rate of data that records none. [default: 30]")
@click.option(
    "--cache-dir",
    type=click.Path(file_okay=False),
    help="Where converted sources lie. [default: ~/.cache/playshards/converted]",
)
@click.argument("flags", nargs=-1, type=click.UNPROCESSED)
def lerobot_train_command(flags: tuple[str, ...], **options: Any) -> None:
    """Run LeRobot's trainer on our loader. FLAGS are its own: see `lerobot-train --help`.

    --dataset.root may also name LeRobot v2, any other source, shards, or a mixture's YAML file.
    A resumed run keeps the options below, unless you give them again.
    """
    if options["decoded_bytes"]:
        parse_size(options["decoded_bytes"], "--decoded-bytes")
    if options["cache_dir"]:
        options["cache_dir"] = str(absolute_path(options["cache_dir"]))
    from playshards.pipeline.lerobot.trainer import train

    train(flags, {name: value for name, value in options.items() if value is not None})
