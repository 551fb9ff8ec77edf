"""Linear layers whose weights stay in the layout that the CPU's matrix kernels read.

`torch.nn.Linear` has oneDNN rearrange its weight on every call, which at a few dozen rows costs a good part of the
product itself. torch has no public way to do that once, so this module alone uses the private `torch.ops.mkldnn`
operators, the ones that `torch.compile` emits for frozen weights.
"""

import platform

import torch
from torch import Tensor, nn

TYPICAL_ROWS = 32  # guides oneDNN's choice of layout; any number of rows works


class PackedLinear(nn.Module):
    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.bias = linear.bias
        self.dtype = linear.weight.dtype

    def load(self, weight: Tensor) -> None:
        dense = weight.detach().to("cpu", self.dtype).contiguous()
        self.weight = torch.ops.mkldnn._reorder_linear_weight(dense, TYPICAL_ROWS)

    def forward(self, inputs: Tensor) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise.default(inputs, self.weight, self.bias, "none", [], "")


def can_pack(device: torch.device, dtype: torch.dtype) -> bool:
    if (
        device.type != "cpu"
        or platform.machine() not in ("x86_64", "AMD64")
        or not torch.backends.mkldnn.is_available()
    ):
        return False
    return dtype == torch.float32 or (dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported())


def pack_linears(model: nn.Module) -> dict[str, list[PackedLinear]]:
    """Replace the projections and the head. Returns the new layers by the name of the parameter that each needs."""
    names: dict[Tensor, str] = {parameter: name for name, parameter in model.named_parameters()}
    packed: dict[str, list[PackedLinear]] = {}
    for path, module in list(model.named_modules()):
        # Other linear layers, such as routers, may have their weight read by their parent.
        if type(module) is nn.Linear and path.endswith(("_proj", "lm_head")):
            layer = PackedLinear(module)
            model.set_submodule(path, layer)
            packed.setdefault(names[module.weight], []).append(layer)
    return packed
