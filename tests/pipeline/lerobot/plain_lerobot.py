"""Runs checkpoints without playshards, on a raw frame: `python plain_lerobot.py FRAME OUT CHECKPOINT...`.

For each, OUT gets what the policy is given, and the action that goes to the robot.
"""

import sys

sys.modules["playshards"] = None  # so that importing it fails

import torch  # noqa: E402
from draccus.wrappers.field_wrapper import FieldWrapper  # noqa: E402
from lerobot.configs import PreTrainedConfig  # noqa: E402
from lerobot.policies import get_policy_class, make_pre_post_processors  # noqa: E402

FieldWrapper.help = ""  # see `flags_without_help`
frame_file, out, *folders = sys.argv[1:]
results = []
for folder in folders:
    policy = get_policy_class(PreTrainedConfig.from_pretrained(folder).type).from_pretrained(folder)
    before, after = make_pre_post_processors(policy.config, pretrained_path=folder)
    inputs = before(torch.load(frame_file))
    tensors = {key: value for key, value in inputs.items() if torch.is_tensor(value)}
    action = policy.select_action(dict(tensors))
    results.append({"inputs": tensors, "action": after(action), "at_zero": after(0 * action)})
torch.save(results, out)
