"""Find the policy that the user names, and build as many as the simulators need."""

import copy
import functools
import inspect
import pkgutil
from collections.abc import Callable, Mapping
from typing import Any

from playshards.envs.arguments import checked_count
from playshards.envs.evaluation.websocket_policy import WebsocketPolicy
from playshards.envs.rollouts.seeding import seed_globals_with
from playshards.shard_tools.storage.locations import shown


class Policies:
    """One batched policy, or a plain one for each row. Closes the connections of those that it built."""

    def __init__(self, policy: Any, options: Mapping[str, Any] | None, seed: int) -> None:
        self._name, self._seed, self._built = _name_of(policy), seed, list[Any]()
        options = dict(options or {})
        if isinstance(policy, str):
            if _is_url(policy) and options:
                raise ValueError("Policy options are for a factory, but a server's policy is built already")
            policy = functools.partial(WebsocketPolicy, policy) if _is_url(policy) else _imported(policy)
        self._given = policy
        self._make = self._factory(policy, options)
        self.settings = {"policy": self._name, "policy_options": options}
        first = self._add()
        # A policy can serve many simulators only if it can forget one of them.
        self.batched = "rows" in inspect.signature(first.reset).parameters
        self.window_dataset = getattr(first, "window_dataset", None)

    def checked_batch_size(self, batch_size: int | None, rows: int) -> int | None:
        if batch_size is None:
            return None if self.batched else 1
        if checked_count("batch_size", batch_size) > 1 and not self.batched:
            raise ValueError(f"{self._name} cannot be called in batches, since its reset() takes no `rows`")
        if batch_size > rows:
            raise ValueError(
                f"A process holds one simulator, so a batch of {batch_size} needs as many processes"
            )
        return batch_size

    def for_rows(self, rows: int) -> list[Any]:
        while not self.batched and len(self._built) < rows:
            self._add()
        return self._built

    def close(self) -> None:
        for policy in self._built:
            if isinstance(policy, WebsocketPolicy) and policy is not self._given:
                policy.close()

    def _factory(self, policy: Any, options: dict[str, Any]) -> Callable[[], Any]:
        if inspect.isclass(policy) or (callable(policy) and not hasattr(policy, "step")):
            try:
                inspect.signature(policy).bind(**options)
            except TypeError as error:
                raise ValueError(
                    f"{self._name} cannot be called with the options {options}: {error}"
                ) from None
            return functools.partial(policy, **options)
        if options:
            raise ValueError(f"Policy options are for a factory, but {self._name} is built already")
        return lambda: copy.deepcopy(policy) if self._built else policy

    def _add(self) -> Any:
        # Each copy gets the same weights, even random ones. CALVIN's script seeds at this point too.
        seed_globals_with(self._seed)
        policy = self._make()
        if not all(callable(getattr(policy, method, None)) for method in ("reset", "step")):
            raise ValueError(
                f"A policy needs reset() and step(obs, goal), but {self._name} gave {policy!r:.80}"
            )
        if any(policy is other for other in self._built):
            raise ValueError(
                f"{self._name} must build a new policy on each call, so that none share a memory"
            )
        self._built.append(policy)
        return policy


def _is_url(policy: str) -> bool:
    return policy.startswith(("ws://", "wss://"))


def _name_of(policy: Any) -> str:
    if isinstance(policy, str):
        return shown(policy) if _is_url(policy) else policy
    named = policy.func if isinstance(policy, functools.partial) else policy
    named = named if hasattr(named, "__qualname__") else type(named)
    return f"{named.__module__}:{named.__qualname__}"


def _imported(name: str) -> Any:
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise ValueError(
            f"Cannot load the policy {name!r}: {error}. Name it as package.module:factory, or ws://host:port."
        ) from error
