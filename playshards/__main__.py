from playshards.shard_tools.commands.cli import main

if __name__ == "__main__":
    main(prog_name="playshards")
