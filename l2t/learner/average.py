"""The weights of an EMA teacher."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from l2t import ranks
from l2t.learner.models import gathered, whole_shape
from l2t.learner.zero import TrainedModel


class MovingAverage:
    """Float32 weights that follow the student's master weights. Each rank holds an equal slice of every tensor."""

    def __init__(self, student: TrainedModel, own: dict[str, nn.Parameter], rate: float, fleeting: bool) -> None:
        """`own` are the parameters that the teacher computes with, under the names of the student's.

        If `fleeting`, they take memory only inside `applied`, and so not while the student's activations do.
        """
        self.student, self.own, self.rate, self.fleeting = student, own, rate, fleeting
        self.shapes = {name: whole_shape(parameter) for name, parameter in own.items()}
        self.slices: dict[str, Tensor] = {}
        self.restart()

    def restart(self) -> None:
        """Takes the student's weights as they are."""
        for name in self.own:
            self._set(name, _slice(self.student.master_weight(name)).clone())

    def update(self) -> None:
        for name, values in self.slices.items():
            self._set(name, values.lerp_(_slice(self.student.master_weight(name)), self.rate))

    @contextmanager
    def applied(self) -> Iterator[None]:
        fleeting = self.own if self.fleeting else {}
        for name, parameter in fleeting.items():
            parameter.data = self._whole(name).to(parameter.dtype)
        yield
        for parameter in fleeting.values():
            parameter.data = parameter.new_empty(0)

    def save(self, file: Path) -> None:
        whole = ((name, self._whole(name)) for name in self.own)
        tensors = {name: values.cpu() for name, values in whole if ranks.rank() == 0}
        if tensors:
            save_file(tensors, file)

    def load(self, file: Path) -> None:
        with safe_open(file, "pt") as saved:
            for name, values in self.slices.items():
                self._set(name, values.copy_(_slice(saved.get_tensor(name))))

    @torch.no_grad()
    def _set(self, name: str, values: Tensor) -> None:
        self.slices[name] = values
        if self.fleeting:
            self.own[name].data = self.own[name].new_empty(0)
            return
        with gathered([self.own[name]], modify=True):
            self.own[name].copy_(self._whole(name))

    def _whole(self, name: str) -> Tensor:
        values, shape = self.slices[name], self.shapes[name]
        if ranks.size() > 1:
            parts = values.new_empty(ranks.size(), len(values))
            torch.distributed.all_gather(list(parts), values)
            values = parts.flatten()
        return values[: shape.numel()].view(shape)


def _slice(tensor: Tensor) -> Tensor:
    flat = tensor.detach().flatten()
    if padding := -len(flat) % ranks.size():
        flat = F.pad(flat, (0, padding))
    return flat.view(ranks.size(), -1)[ranks.rank()].to(ranks.device())
