"""The `playshards` command: the commands of shard_tools, and `evaluate`."""

import click

from playshards import __version__
from playshards.envs.evaluation.command import evaluate_command
from playshards.shard_tools.commands.cli import main

click.version_option(__version__, prog_name="playshards")(main)
main.add_command(evaluate_command)

if __name__ == "__main__":
    main(prog_name="playshards")
