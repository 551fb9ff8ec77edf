"""One file for each method. A user's own method imports what it needs from here."""

import inspect
from typing import Any

from l2t.errors import UserError
from l2t.methods.base import Loss, Method, Tokens
from l2t.methods.grpo import Grpo, clipped_loss
from l2t.methods.rlrt import Rlrt
from l2t.methods.rlsd import Rlsd
from l2t.methods.sdpo import Sdpo
from l2t.methods.srpo import Srpo
from l2t.plugins import load_plugin
from l2t.recipe.methods import CustomConfig, MethodConfig

__all__ = ["Loss", "Method", "Tokens", "build_method", "clipped_loss"]

METHODS: dict[str, type[Method[Any]]] = {"grpo": Grpo, "rlsd": Rlsd, "rlrt": Rlrt, "sdpo": Sdpo, "srpo": Srpo}


def build_method(config: MethodConfig) -> Method[Any]:
    if not isinstance(config, CustomConfig):
        return METHODS[config.name](config)
    method = load_plugin(config.file, "method.file")
    if not (isinstance(method, type) and issubclass(method, Method) and method.loss is not Method.loss):
        raise UserError(f"method.file: {config.file} must be a subclass of l2t.methods.Method with a `loss`.")
    try:
        inspect.signature(method).bind(config, **config.options)
    except TypeError as error:
        raise UserError(f"method.options do not fit the constructor of {config.file}: {error}.") from error
    return method(config, **config.options)
