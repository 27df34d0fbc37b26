"""`cache`: list and clear what playshards keeps on this machine."""

import fcntl
import os
import time
from pathlib import Path

import click

from playshards.shard_tools.commands.printing import aligned
from playshards.shard_tools.sizes import describe_size
from playshards.shard_tools.storage import job_folder
from playshards.shard_tools.storage.kept import KeptFolder, kept_folders
from playshards.shard_tools.storage.locations import absolute_path


class _JobFrames(KeptFolder):
    """A job's temporary frames, which a kill leaves behind. The job locks the folder, and has no note."""

    @classmethod
    def at(cls, folder: Path) -> KeptFolder | None:
        try:
            status = folder.lstat()
        except FileNotFoundError:  # the job has just ended
            return None
        if status.st_uid != os.getuid() or folder.is_symlink():
            return None
        return cls(folder, "decoded frames", "a job", status.st_mtime, job_folder.OWN_FILE)

    def is_in_use(self) -> bool:
        try:
            descriptor = os.open(self.folder, os.O_RDONLY)
        except FileNotFoundError:
            return False
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            return True
        finally:
            os.close(descriptor)
        return False

    def remove(self) -> bool:
        job_folder.remove_if_abandoned(self.folder)
        return not self.is_in_use()


@click.command("cache")
@click.argument("sources", nargs=-1)
@click.option("--clear", is_flag=True, help="Remove the entries that no running job uses.")
def cache_command(sources: tuple[str, ...], clear: bool) -> None:
    """List what playshards keeps on this machine, or only what it keeps of SOURCES."""
    entries = [*filter(None, map(_JobFrames.at, job_folder.job_folders())), *kept_folders()]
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
