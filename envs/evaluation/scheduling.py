"""Keep every simulator on a chain, and call the policy whenever a batch of them waits."""

import math
import time
from collections import deque
from collections.abc import Iterator, Mapping

from playshards.envs.evaluation.actor import Actor
from playshards.envs.evaluation.chain import Chain
from playshards.envs.evaluation.player import Episode, Look
from playshards.envs.rollouts.processes import RolloutError, Workers


def play_chains(
    players: Workers, actor: Actor, chains: Mapping[int, Chain], batch_size: int | None
) -> Iterator[Episode]:
    """Yield each chain's episode as it ends.

    With a `batch_size`, batches are full until fewer chains than that are left. Without, a batch waits for
    more rows only as long as the policy's last call took, since after that a second call is cheaper.
    """
    unplayed = deque(chains)
    playing: dict[int, int] = {}  # each row's chain
    looks: dict[int, Look] = {}
    call_seconds, deadline = math.inf, math.inf

    def refill(row: int) -> None:
        if unplayed:
            playing[row] = number = unplayed.popleft()
            players.ask(row, "begin", number, chains[number])

    def batch_is_due() -> bool:
        if len(looks) >= min(batch_size or math.inf, len(playing)):
            return True
        impatient = batch_size is None and deadline < math.inf
        return impatient and not players.answers_within(deadline - time.monotonic())

    try:
        for row in range(len(players)):
            refill(row)
        while playing:
            row, answer = players.next_answer()
            if isinstance(answer, Look):
                deadline = deadline if looks else time.monotonic() + call_seconds
                looks[row] = answer
            else:
                yield answer
                del playing[row]
                refill(row)
            if looks and batch_is_due():
                batch, looks, began = dict(sorted(looks.items())), {}, time.monotonic()
                chunks = actor.act(batch)
                call_seconds = time.monotonic() - began
                for row, chunk in zip(batch, chunks):
                    players.ask(row, "advance", chunk)
    except RolloutError as error:
        if error.process is None:
            raise
        raise RolloutError(f"Chain {playing[error.process]}: {error}", error.process) from None
