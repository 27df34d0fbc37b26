"""`cache`: list and clear what playshards keeps on this machine."""

import time

import click

from playshards.shard_tools.commands.printing import aligned
from playshards.shard_tools.sizes import describe_size
from playshards.shard_tools.storage.kept import KeptFolder, kept_folders
from playshards.shard_tools.storage.locations import absolute_path


@click.command("cache")
@click.argument("sources", nargs=-1)
@click.option("--clear", is_flag=True, help="Remove the entries that no running job uses.")
def cache_command(sources: tuple[str, ...], clear: bool) -> None:
    """List what playshards keeps on this machine, or only what it keeps of SOURCES."""
    entries = kept_folders()
    for source in sources:
        if not any(_is_named(entry, source) for entry in entries):
            raise click.ClickException(f"nothing is kept of {source}. `playshards cache` lists what is")
    if sources:
        entries = [entry for entry in entries if any(_is_named(entry, source) for source in sources)]
    if not entries:
        click.echo("playshards keeps nothing on this machine")
    elif clear:
        _clear(entries)
    else:
        _list(entries)


def _is_named(entry: KeptFolder, name: str) -> bool:
    """Whether this is the entry's source or its own folder."""
    path = absolute_path(name).resolve()
    return entry.source.rstrip("/") in (name.rstrip("/"), str(path)) or entry.folder == path


def _list(entries: list[KeptFolder]) -> None:
    rows = [["kind", "size", "last use", "source", "folder"]]
    total = 0
    for entry in entries:
        size = entry.disk_bytes()
        total += size
        last_use = time.strftime("%Y-%m-%d %H:%M", time.localtime(entry.last_use))
        if entry.is_in_use():
            last_use = "in use"
        rows.append([entry.kind, describe_size(size), last_use, entry.source, str(entry.folder)])
    click.echo(
        "\n".join([*aligned(rows), f"{describe_size(total)} in all. --clear removes what is not in use"])
    )


def _clear(entries: list[KeptFolder]) -> None:
    for entry in entries:
        what = f"the {entry.kind} of {entry.source}"
        size = describe_size(entry.disk_bytes())
        if not entry.remove():
            click.echo(f"kept {what}: a running job uses them")
        elif entry.folder.exists():
            click.echo(f"removed {what} ({size}), and left what playshards did not write in {entry.folder}")
        else:
            click.echo(f"removed {what} ({size})")
