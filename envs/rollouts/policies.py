"""The policy protocol of rollouts and evaluations: find the user's policy, build it, and call it.

A policy has `step(obs, goal)`, which returns an action or a chunk, and `reset()`. If `reset` takes `rows`,
one policy serves all simulators in batches. Otherwise each simulator has a policy of its own.
"""

import contextlib
import copy
import functools
import inspect
import pkgutil
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from playshards.envs.observations import joined
from playshards.envs.rollouts.playing import Look
from playshards.envs.rollouts.processes import startup_timeout
from playshards.envs.rollouts.seeding import seed_globals_with
from playshards.envs.rollouts.watchdog import Watchdog
from playshards.envs.rollouts.websocket_policy import WebsocketPolicy
from playshards.shard_tools.storage.locations import shown


class Policies:
    """One batched policy, or a plain one for each row. Closes the connections of those that it built.

    Their torch modules are in evaluation mode until `close()`. RolloutRunner's policies are `batched` when
    its caller says so, and need not take `rows` for that.
    """

    def __init__(
        self,
        policy: Any,
        options: Mapping[str, Any] | None,
        seed: int,
        timeout: float | None,
        batched: bool | None = None,
    ) -> None:
        self.name = name_of(policy)
        self.options = dict(options or {})
        self._seed = seed
        self._built: list[Any] = []
        self._were_training: list[torch.nn.Module] = []
        self._timeout = timeout
        self._startup = startup_timeout(timeout)
        if isinstance(policy, str) and _is_url(policy):
            if options:
                raise ValueError("Policy options are for a factory, but a server's policy is built already")
            policy = functools.partial(WebsocketPolicy, policy, timeout=self._startup)
        elif isinstance(policy, str):
            policy = _imported(policy)
        self._given = policy
        self._make = self._factory(policy, self.options)
        self._watchdog = Watchdog()
        try:
            first = self._add()
        except BaseException:
            self.close()
            raise
        rows = None
        with contextlib.suppress(ValueError):  # a compiled method, such as TorchScript's, has no signature
            rows = inspect.signature(first.reset).parameters.get("rows")
        self._takes_rows = rows is not None and (batched is None or rows.default is rows.empty)
        self.batched = batched or self._takes_rows
        self.window_dataset = getattr(first, "window_dataset", None)

    def build_for(self, rows: int) -> None:
        while not self.batched and len(self._built) < rows:
            self._add()

    @contextlib.contextmanager
    def acting(self, looks: Mapping[int, Look], since: float | None = None) -> Iterator[str]:
        """Goes round `reset` and `step`: no gradients, and a time limit. Gives the looks' names."""
        names = "; ".join(look.name for look in looks.values())
        with torch.no_grad(), self._watchdog.limit(self._timeout, f"{names}: the policy", since):
            yield names

    def reset(self, rows: list[int]) -> None:
        """These rows are about to start a task."""
        policy = self._built[0 if self.batched else rows[0]]
        if self._takes_rows:
            policy.reset(rows=rows)
        else:
            policy.reset()

    def step(self, inputs: Mapping[int, tuple[Any, dict[str, Any]]]) -> Any:
        """An output for each row's observation and goal. A plain policy is given one row at a time."""
        if not self.batched:
            return [self._built[row].step(obs, goal) for row, (obs, goal) in inputs.items()]
        observations, goals = zip(*inputs.values())
        goal: dict[str, Any] = {key: [each[key] for each in goals] for key in goals[0]}
        return self._built[0].step(joined(list(observations)), {**goal, "lang": torch.cat(goal["lang"])})

    def close(self) -> None:
        self._watchdog.close()
        for module in self._were_training:
            module.training = True
        for policy in self._built:
            if isinstance(policy, WebsocketPolicy) and policy is not self._given:
                policy.close()

    def _factory(self, policy: Any, options: dict[str, Any]) -> Callable[[], Any]:
        if inspect.isclass(policy) or (callable(policy) and not hasattr(policy, "step")):
            try:
                inspect.signature(policy).bind(**options)
            except TypeError as error:
                raise ValueError(f"{self.name} cannot be called with options {options}: {error}") from None
            return functools.partial(policy, **options)
        if options:
            raise ValueError(f"Policy options are for a factory, but {self.name} is built already")
        return self._given_or_a_copy

    def _given_or_a_copy(self) -> Any:
        if self._built:
            return copy.deepcopy(self._given)
        return self._given

    def _add(self) -> Any:
        # Each copy gets the same weights, even random ones. CALVIN's script seeds at this point too.
        seed_globals_with(self._seed)
        with self._watchdog.limit(self._startup, f"Building the policy {self.name}"):
            policy = self._make()
        if not is_policy(policy):
            raise ValueError(f"A policy needs reset() and step(obs, goal). {self.name} gave {policy!r:.80}")
        if any(policy is other for other in self._built):
            raise ValueError(f"{self.name} must build a new policy on each call, so that none share a memory")
        self._built.append(policy)
        self._switch_to_evaluation(policy)
        return policy

    def _switch_to_evaluation(self, policy: Any) -> None:
        """Dropout would lower the score, and batch norm would learn from the rollouts."""
        for held in (policy, *getattr(policy, "__dict__", {}).values()):
            if isinstance(held, torch.nn.Module):
                # A frozen TorchScript module has no mode.
                self._were_training += [each for each in held.modules() if getattr(each, "training", False)]
                held.eval()


def policy_goal(task: str, text: str, lang: torch.Tensor, row: int, seed: int) -> dict[str, Any]:
    return {"task": task, "lang_text": text, "lang": lang.unsqueeze(0), "row": row, "seed": seed}


def is_policy(policy: Any) -> bool:
    return all(callable(getattr(policy, method, None)) for method in ("reset", "step"))


def _is_url(policy: str) -> bool:
    return policy.startswith(("ws://", "wss://"))


def name_of(policy: Any) -> str:
    if isinstance(policy, str):
        if _is_url(policy):
            return shown(policy)
        return policy
    if isinstance(policy, functools.partial):
        policy = policy.func
    if not hasattr(policy, "__qualname__"):
        policy = type(policy)
    return f"{policy.__module__}:{policy.__qualname__}"


def _imported(name: str) -> Any:
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise ValueError(
            f"Cannot load the policy {name!r}: {error}. Name it as package.module:factory, or ws://host:port."
        ) from error
