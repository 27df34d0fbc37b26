"""What one run of `convert` answers for in one split, and the running of a task for each shard."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

from tqdm import tqdm

from playshards.shard_tools import ranges
from playshards.shard_tools.conversion.backends import Workers
from playshards.shard_tools.conversion.plan import Plan
from playshards.shard_tools.conversion.shard_task import ShardTask
from playshards.shard_tools.format.manifest import checksum_of
from playshards.shard_tools.storage.destination import Destination

T = TypeVar("T")


@dataclass(frozen=True)
class Assignment:
    plan: Plan
    destination: Destination
    own: list[int]  # the shards that this part answers for
    whole: bool  # whether there are no other parts
    skip_bad_frames: bool
    progress: bool
    staging: bool = False  # whether the destination's files must stay as they are until all is built

    @property
    def where(self) -> str:
        return self.destination.where("")[:-1]

    def frames(self, numbers: Sequence[int]) -> int:
        return sum(int(ranges.lengths(self.plan.shards[number]).sum()) for number in numbers)

    def task(self, number: int) -> ShardTask:
        clips = self.plan.shards[number]
        return ShardTask(
            self.destination, self.plan.shard_name(number), clips, self.plan.source.frames.part(clips),
            self.plan.fields, self.plan.profile, self.skip_bad_frames, checksum_of(self.plan.identity),
            self.staging,
        )  # fmt: skip

    def each(
        self, workers: Workers, verb: str, numbers: Sequence[int], call: Callable[[int], Callable[[], T]]
    ) -> Iterator[tuple[int, T]]:
        """Each shard's number and result as it finishes, under a progress bar."""
        total, label = self.frames(numbers), f"{verb} {self.plan.source.name}"
        with tqdm(desc=label, total=total, unit="frame", disable=not (self.progress and total)) as bar:
            for position, result in workers.run(map(call, numbers)):
                bar.update(self.frames([numbers[position]]))
                yield numbers[position], result
