"""`playshards lerobot-train`, which records its steps in the folder $RECORD, and stalls at $STALL_AFTER."""

import json
import os
import time
from itertools import count
from pathlib import Path

from draccus.wrappers.field_wrapper import FieldWrapper
from lerobot.scripts import lerobot_train

import benchmarks.linear_policy  # noqa: F401
from playshards.__main__ import main

update_policy = lerobot_train.update_policy
steps = count()


def recorded(metrics, policy, batch, *arguments, **keywords):
    if str(next(steps)) == os.environ.get("STALL_AFTER"):
        time.sleep(600)
    result = update_policy(metrics, policy, batch, *arguments, **keywords)
    with Path(os.environ["RECORD"], os.environ.get("RANK", "0")).open("a") as file:
        print(json.dumps({"index": batch["index"].tolist(), "loss": metrics.loss.val}), file=file)
    return result


if __name__ == "__main__":
    lerobot_train.update_policy = recorded
    FieldWrapper.help = ""  # see `flags_without_help`
    main(prog_name="playshards")
