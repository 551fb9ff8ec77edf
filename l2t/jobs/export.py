"""`l2t export`: a checkpoint as a plain Transformers model."""

import shutil
from pathlib import Path

import torch

from l2t import files
from l2t.chat import Chat
from l2t.errors import RunError
from l2t.jobs.trained import base_of, is_adapter, load_trained
from l2t.learner.models import merged_weights
from l2t.recipe.schema import Recipe
from l2t.runs.checkpoint import Checkpoint


def export(recipe: Recipe, checkpoint: Checkpoint, out: Path, dtype: str | None) -> None:
    """An adapter is merged in float32 by default, since bfloat16 would round much of a small change away."""
    chat, folder = Chat(base_of(recipe.model, checkpoint)), files.partial(out)
    model = load_trained(recipe.model, checkpoint, chat, torch.float32 if is_adapter(checkpoint) else "auto")
    precision = getattr(torch, dtype) if dtype else model.dtype
    weights = {name: weight.to(precision) for name, weight in merged_weights(model)}
    try:
        shutil.rmtree(folder, ignore_errors=True)
        model.to(precision).save_pretrained(folder, state_dict=weights)
        chat.tokenizer.save_pretrained(folder)
        files.publish(out)
    except Exception as error:  # each library has its own for a full disk
        shutil.rmtree(folder, ignore_errors=True)
        raise RunError(f"cannot write {out}: {error}") from error
