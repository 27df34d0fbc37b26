"""The flags of LeRobot's trainer that we cannot honour, or that have no effect."""

import dataclasses
import re
from typing import Any

from playshards.pipeline.training.messages import say
from playshards.shard_tools.errors import listed

_REFUSED = r"--dataset\.(streaming.*|repo_type|storage_options)"
_IDLE = r"--(dataset\.video_.*|persistent_workers|dataloader_multiprocessing_context|tolerance_s)"


def check_flags(cfg: Any) -> None:
    changed = changed_flags(cfg)
    if refused := [flag for flag in changed if re.fullmatch(_REFUSED, flag)]:
        raise ValueError(f"playshards cannot honour {listed(refused)}. Leave that out")
    if idle := [flag for flag in changed if re.fullmatch(_IDLE, flag)]:
        say(f"these concern LeRobot's own loader, and have no effect: {listed(idle)}")


def changed_flags(cfg: Any) -> list[str]:
    """The dataset's and the trainer's own flags that differ from their defaults."""
    changed = []
    for prefix, config in (("--dataset.", cfg.dataset), ("--", cfg)):
        for field in dataclasses.fields(config):
            default = field.default
            if callable(field.default_factory):
                default = field.default_factory()
            if getattr(config, field.name) != default:
                changed.append(prefix + field.name)
    return changed


def flags_that_read_files(cfg: Any) -> list[str]:
    """The flags in use with which LeRobot opens the dataset's folder itself, and looks frames up by index."""
    flags = []
    if getattr(cfg.sample_weighting, "type", "") == "rabc":
        flags.append("--sample_weighting.type=rabc")
    if cfg.trainable_config.type == "sarm":
        flags.append("--reward_model.type=sarm")
    return flags + flags_that_measure_files(cfg)


def flags_that_measure_files(cfg: Any) -> list[str]:
    """The flags in use with which LeRobot fits something to the actions in the dataset's folder."""
    policy = cfg.trainable_config
    flags = []
    if policy.type == "groot" and policy.use_relative_actions:
        flags.append("--policy.use_relative_actions")
    if getattr(policy, "auto_fit_fast_tokenizer", False) and policy.enable_fast_action_loss:
        flags.append("--policy.auto_fit_fast_tokenizer")
    return flags
