"""The tables that several commands print."""


def aligned(rows: list[list[str]]) -> list[str]:
    """The lines of a table, with each column as wide as its widest cell."""
    widths = [max(map(len, column)) for column in zip(*rows)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
