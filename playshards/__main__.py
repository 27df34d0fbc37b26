"""The `playshards` command, which gathers the commands of all three packages."""

from playshards.envs.commands import COMMANDS
from playshards.pipeline.lerobot.command import lerobot_train_command
from playshards.pipeline.openpi.command import openpi_train_command
from playshards.pipeline.training.info import describe_mixture
from playshards.shard_tools.commands.cli import main
from playshards.shard_tools.commands.info import FILE_DESCRIBERS

for command in (*COMMANDS, lerobot_train_command, openpi_train_command):
    main.add_command(command)
FILE_DESCRIBERS.update({".yaml": describe_mixture, ".yml": describe_mixture})

if __name__ == "__main__":
    main(prog_name="playshards")
