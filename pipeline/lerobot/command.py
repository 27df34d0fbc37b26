"""`playshards lerobot-train`. LeRobot and torch are imported only once it runs."""

from typing import Any

import click

from playshards.pipeline.training.launching import data_options


@click.command("lerobot-train", context_settings={"ignore_unknown_options": True})
@click.option("--resize", metavar="HxW", help="Resize every colour camera. The checkpoint does so too.")
@data_options
@click.argument("flags", nargs=-1, type=click.UNPROCESSED)
def lerobot_train_command(flags: tuple[str, ...], **options: Any) -> None:
    """Run LeRobot's trainer on our loader. FLAGS are its own: see `lerobot-train --help`.

    --dataset.root may also name LeRobot v2, any other source, shards, or a mixture's YAML file.
    A resumed run keeps the options below, unless you give them again.
    """
    from playshards.pipeline.lerobot.trainer import train

    train(flags, {name: value for name, value in options.items() if value is not None})
