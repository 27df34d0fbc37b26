"""The threads, device and memory of one pass, which all parts of a mixture share."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from playshards.pipeline.batching.devices import Device
from playshards.pipeline.reading.fetching import fetching_threads
from playshards.pipeline.threads import ThreadPool
from playshards.shard_tools.format.split import Split

Kept = dict[object, tuple[object, Any]]


@dataclass(frozen=True)
class Resources:
    threads: ThreadPool
    fetching: ThreadPool
    device: Device
    kept: Kept

    def keep(self, owner: object, purpose: object, make: Callable[[], Any]) -> Any:
        """Memory that outlives the pass. It is made anew if its purpose has changed."""
        if owner not in self.kept or self.kept[owner][0] != purpose:
            self.kept.pop(owner, None)
            self.kept[owner] = purpose, make()
        return self.kept[owner][1]


def open_resources(
    stack: ExitStack, splits: Sequence[Split], threads: int, device: Device, shelf: list[Kept]
) -> Resources:
    """They last until the stack closes. Kept memory is off the shelf meanwhile, so no two passes share it."""
    kept = shelf.pop() if shelf else {}
    resources = Resources(ThreadPool("playshards-assemble", threads), fetching_threads(splits), device, kept)

    def join_and_shelve() -> None:
        resources.threads.join()
        shelf[:] = [kept]

    for step in (join_and_shelve, resources.threads.close, resources.fetching.close):
        stack.callback(step)
    return resources
