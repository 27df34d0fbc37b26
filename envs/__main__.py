"""`python -m playshards.envs`, which earlier releases needed for `record` and `merge`."""

import click

from playshards.envs.commands import COMMANDS

main = click.Group(
    commands=COMMANDS, context_settings={"show_default": True, "help_option_names": ["-h", "--help"]}
)

if __name__ == "__main__":
    main(prog_name="python -m playshards.envs")
