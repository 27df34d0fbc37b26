"""Tables and names that several commands print."""

from playshards.shard_tools.format.split import Split


def aligned(rows: list[list[str]]) -> list[str]:
    """The lines of a table, with each column as wide as its widest cell."""
    widths = [max(map(len, column)) for column in zip(*rows)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def episode_name(split: Split, episode: int) -> str:
    """An episode by its place in the split, and by its number in the source if that is another."""
    numbers = split.episode_values.get("episode_index")
    if numbers is None or str(numbers[episode]) in (str(episode), "None"):
        return f"episode {episode}"
    return f"episode {episode} (episode_index {numbers[episode]})"
