"""A LeRobot policy that costs almost nothing: `--policy.type=linear`, once this module is imported."""

from dataclasses import dataclass, field
from typing import Any

import torch
from lerobot.configs import NormalizationMode, PreTrainedConfig
from lerobot.policies import PreTrainedPolicy
from lerobot.policies.act.configuration_act import ACTConfig
from lerobot.policies.act.processor_act import make_act_pre_post_processors

make_linear_pre_post_processors = make_act_pre_post_processors  # LeRobot finds it by this name
_STRIDE = 160  # with more pixels, the optimiser's step would take longer than loading a batch


@PreTrainedConfig.register_subclass("linear")
@dataclass
class LinearConfig(ACTConfig):
    """ACT's samples. Pictures are not normalised, which on a CPU takes longer than decoding them."""

    normalization_mapping: dict[str, NormalizationMode] = field(
        default_factory=lambda: dict.fromkeys(("STATE", "ACTION"), NormalizationMode.MEAN_STD)
    )


class LinearPolicy(PreTrainedPolicy):
    """One linear layer, from the state and a coarse grid of pixels to the chunk of actions."""

    config_class = LinearConfig
    name = "linear"

    def __init__(self, config: LinearConfig, **_: Any) -> None:
        super().__init__(config)
        blank = {key: torch.zeros(1, *feature.shape) for key, feature in config.input_features.items()}
        self.layer = torch.nn.Linear(
            self._inputs(blank).shape[1], config.chunk_size * config.action_feature.shape[0]
        )

    def _inputs(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        pixels = [batch[key][..., ::_STRIDE, ::_STRIDE].flatten(1) for key in self.config.image_features]
        return torch.cat([batch["observation.state"], *pixels], dim=1)

    def predict_action_chunk(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        return self.layer(self._inputs(batch)).unflatten(1, (self.config.chunk_size, -1))

    def select_action(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        return self.predict_action_chunk(batch)[:, 0]

    def forward(self, batch: dict[str, torch.Tensor], reduction: str = "mean") -> tuple[torch.Tensor, None]:
        errors = (self.predict_action_chunk(batch) - batch["action"]).abs().mean(2)
        losses = (errors * ~batch["action_is_pad"]).mean(1)
        if reduction == "none":
            return losses, None
        return losses.mean(), None

    def get_optim_params(self) -> Any:
        return self.parameters()

    def reset(self) -> None:
        """It keeps nothing between steps."""
