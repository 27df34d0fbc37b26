"""The `playshards` command, which gathers the commands of all three packages."""

from playshards.envs.commands import COMMANDS
from playshards.pipeline.lerobot.command import lerobot_train_command
from playshards.shard_tools.commands.cli import main

for command in (*COMMANDS, lerobot_train_command):
    main.add_command(command)

if __name__ == "__main__":
    main(prog_name="playshards")
