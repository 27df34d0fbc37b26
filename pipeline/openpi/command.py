"""`playshards openpi-train`. openpi, JAX and torch are imported only once it runs."""

from typing import Any

import click

from playshards.pipeline.training.launching import data_options
from playshards.shard_tools.storage.locations import absolute_path, is_url


@click.command("openpi-train", context_settings={"ignore_unknown_options": True})
@click.option(
    "--data",
    metavar="PATH",
    help="LeRobot v2 or v3, any other source, shards, or a mixture's YAML file. "
    "[default: the configuration's repo_id]",
)
@click.option("--pytorch", is_flag=True, help="Run openpi's PyTorch trainer in place of the JAX one.")
@data_options
@click.argument("flags", nargs=-1, required=True, type=click.UNPROCESSED, metavar="CONFIG [FLAGS]...")
def openpi_train_command(flags: tuple[str, ...], **options: Any) -> None:
    """Run openpi's trainer on our loader. Use it in openpi's own environment.

    CONFIG and FLAGS are openpi's, such as --exp-name: see `python scripts/train.py CONFIG --help`.
    A resumed run keeps the options below, unless you give them again.
    """
    if options["data"] == "":
        raise click.BadParameter("it is empty", param_hint="--data")
    if options["data"] and not is_url(options["data"]):
        options["data"] = str(absolute_path(options["data"]))  # the run may be resumed from another folder
    options["pytorch"] = options["pytorch"] or None
    from playshards.pipeline.openpi.internals import train

    train(flags, {name: value for name, value in options.items() if value is not None})
