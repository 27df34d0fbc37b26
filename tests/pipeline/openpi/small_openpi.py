"""The real openpi with small models, and with stand-ins for all that it would download.

As a program, it is the `playshards` command in such an openpi.
"""

import dataclasses
import io
import os
import signal
import time
from itertools import islice
from pathlib import Path

import numpy as np

TOP = "observation.images.top"
HORIZON = 5


def write_tokenizer(home):
    """A SentencePiece model where openpi keeps PaliGemma's, if `home` is its OPENPI_DATA_HOME."""
    import sentencepiece

    texts = [f"Task: fold the towel, State: {number} {255 - number};Action: |" for number in range(256)]
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(texts),
        model_writer=model,
        model_type="bpe",
        vocab_size=480,
        byte_fallback=True,
        minloglevel=2,
    )
    file = Path(home) / "big_vision/paligemma_tokenizer.model"
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(model.getvalue())


class BinnedActions:
    """In place of the FAST processor: a token for each number of the chunk's first and last step."""

    @classmethod
    def from_pretrained(cls, *_, **__):
        return cls()

    def __call__(self, chunks):
        ends = np.asarray(chunks)[:, [0, -1]].reshape(len(chunks), -1)
        return np.digitize(ends, np.linspace(-1, 1, 200)).tolist()


def install():
    """Shrinks the vision tower and the vocabulary, and adds the configuration `small`."""
    import transformers
    from openpi import transforms
    from openpi.models import gemma, pi0_config, siglip, tokenizer
    from openpi.models_pytorch import gemma_pytorch
    from openpi.training import config, optimizer

    assert (Path(os.environ["OPENPI_DATA_HOME"]) / "big_vision").is_dir(), "openpi would download"
    tokenizer.AutoProcessor = BinnedActions
    tiny = siglip.decode_variant("mu/56")
    siglip.decode_variant = lambda _: tiny
    gemma.PALIGEMMA_VOCAB_SIZE = 512
    dummy = dataclasses.replace(gemma.get_config("dummy"), depth=1, head_dim=8)
    gemma.get_config = lambda _: dummy

    def small_paligemma(config):
        vision = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "patch_size": 56}
        config.vision_config.update(vision | {"num_attention_heads": 2, "projection_dim": dummy.width})
        config.text_config.vocab_size = 512
        return transformers.PaliGemmaForConditionalGeneration(config)

    def small_expert(config):
        config.vocab_size = 512
        return transformers.GemmaForCausalLM(config)

    gemma_pytorch.PaliGemmaForConditionalGeneration = small_paligemma
    gemma_pytorch.GemmaForCausalLM = small_expert

    keys = {
        "images": {"cam_high": TOP},
        "state": "observation.state",
        "actions": "action",
        "prompt": "prompt",
    }
    config._CONFIGS_DICT["small"] = config.TrainConfig(
        name="small",
        model=pi0_config.Pi0Config(
            dtype="float32", action_horizon=HORIZON, pi05=True, max_token_len=64, pytorch_compile_mode=None
        ),
        data=config.LeRobotAlohaDataConfig(
            repo_id="lab/aloha",
            adapt_to_pi=False,
            use_delta_joint_actions=False,
            repack_transforms=transforms.Group([transforms.RepackTransform(keys)]),
            base_config=config.DataConfig(prompt_from_task=True),
        ),
        lr_schedule=optimizer.CosineDecaySchedule(warmup_steps=1, peak_lr=1e-3),
        pytorch_training_precision="float32",
        batch_size=8,
        log_interval=1,
        save_interval=4,
        wandb_enabled=False,
    )


def die_at_the_seventh_batch(checkpoint):
    """Kills this process in the middle of its run, as soon as that checkpoint is finished."""
    from playshards.pipeline.openpi.feed import Feed

    numbered_batches = Feed.numbered_batches

    def until_killed(feed):
        yield from islice(numbered_batches(feed), 6)
        while not checkpoint.exists():
            time.sleep(0.05)
        os.kill(os.getpid(), signal.SIGKILL)

    Feed.numbered_batches = until_killed


if __name__ == "__main__":
    from playshards.__main__ import main

    install()
    if "KILL_AFTER" in os.environ:
        die_at_the_seventh_batch(Path(os.environ["KILL_AFTER"]))
    main()
