"""Opens a checkpoint's model for `eval` and `export`. Nothing is unpickled."""

from typing import Any

import torch

from l2t.errors import UserError
from l2t.learner.models import fingerprint, load_model
from l2t.recipe.schema import ModelConfig
from l2t.runs.checkpoint import Checkpoint
from l2t.runs.saver import refuse_changes


def is_adapter(checkpoint: Checkpoint | None) -> bool:
    return checkpoint is not None and (checkpoint.model / "adapter_config.json").is_file()


def base_of(config: ModelConfig, checkpoint: Checkpoint | None) -> ModelConfig:
    """Where the config, tokenizer and plain weights lie: in the checkpoint, unless it holds only an adapter."""
    if checkpoint is None or is_adapter(checkpoint):
        return config
    return config.model_copy(update={"path": str(checkpoint.model)})


def load_trained(config: ModelConfig, checkpoint: Checkpoint | None, dtype: torch.dtype | str) -> Any:
    model = load_model(base_of(config, checkpoint), dtype)
    if checkpoint and is_adapter(checkpoint):
        import peft

        if not (checkpoint.model / "adapter_model.safetensors").is_file():  # PEFT would turn to a pickle
            raise UserError(f"{checkpoint.model} has no adapter_model.safetensors.")
        refuse_changes(checkpoint, {"model.path": fingerprint(model)})
        peft.PeftModel.from_pretrained(model, checkpoint.model, autocast_adapter_dtype=False, torch_device="cpu")
    return model
