"""Keep every simulator on a chain, and call the policy whenever a batch of them waits."""

from collections import deque
from collections.abc import Iterator, Mapping

from playshards.envs.evaluation.actor import Actor
from playshards.envs.evaluation.chain import Chain
from playshards.envs.evaluation.player import Episode, Look
from playshards.envs.rollouts.processes import RolloutError, Workers


def play_chains(
    players: Workers, actor: Actor, chains: Mapping[int, Chain], batch_size: int
) -> Iterator[Episode]:
    """Yield each chain's episode as it ends. Batches are full until fewer chains than that are left."""
    unplayed = deque(chains)
    playing: dict[int, int] = {}  # each row's chain
    looks: dict[int, Look] = {}

    def refill(row: int) -> None:
        if unplayed:
            playing[row] = number = unplayed.popleft()
            players.ask(row, "begin", number, chains[number])

    try:
        for row in range(len(players)):
            refill(row)
        while playing:
            row, answer = players.next_answer()
            if isinstance(answer, Look):
                looks[row] = answer
            else:
                yield answer
                del playing[row]
                refill(row)
            if looks and len(looks) >= min(batch_size, len(playing)):
                batch, looks = dict(sorted(looks.items())), {}
                for row, chunk in zip(batch, actor.act(batch)):
                    players.ask(row, "advance", chunk)
    except RolloutError as error:
        if error.process is None:
            raise
        raise RolloutError(f"Chain {playing[error.process]}: {error}", error.process) from None
