"""The `playshards` command: the commands of shard_tools, and `evaluate`."""

from playshards.envs.evaluation.command import evaluate_command
from playshards.shard_tools.commands.cli import main

main.add_command(evaluate_command)

if __name__ == "__main__":
    main(prog_name="playshards")
