"""From a model's tensors as Transformers holds them to the names and shapes of its checkpoints, which vLLM reads.

Transformers has no public way to do this without writing files, so this module alone uses two of its private functions.
"""

from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.core_model_loading import revert_weight_conversion
from transformers.modeling_utils import set_zero3_state

from l2t.errors import RunError
from l2t.rollout.sampler import weight_names


class CheckpointLayout:
    """Does what `save_pretrained` does, one tensor at a time: it splits fused experts and restores renamed modules."""

    def __init__(self, model_path: str, trust_remote_code: bool) -> None:
        config = AutoConfig.from_pretrained(model_path, trust_remote_code=trust_remote_code)
        with torch.device("meta"), set_zero3_state():  # holds no memory, and ZeRO-3 must not try to shard it
            self.skeleton = AutoModelForCausalLM.from_config(config, trust_remote_code=trust_remote_code)
        self.names = weight_names(self.skeleton)
        # Of a model such as Qwen3.5, Transformers builds the text part alone, under other names. So must the reader.
        is_part = type(self.skeleton.config) is not type(config)
        self.config_overrides = {"architectures": [type(self.skeleton).__name__]} if is_part else {}

    @contextmanager
    def converted(self, weights: Iterable[tuple[str, torch.Tensor]]) -> Iterator[Iterator[tuple[str, torch.Tensor]]]:
        """Convert lazily. On leaving, exhaust `weights`, and refuse a partial set, since the rest would be noise."""
        missing = set(self.names)

        def convert() -> Iterator[tuple[str, torch.Tensor]]:
            for name, tensor in weights:
                missing.discard(name)
                yield from revert_weight_conversion(self.skeleton, {name: tensor}).items()

        stream = convert()
        yield stream
        deque(stream, maxlen=0)
        if missing:
            raise RunError(f"The sampler did not get {len(missing)} of the model's tensors, such as {min(missing)}.")
