"""Running a network in the memory layout and precision that are fastest on its device."""

from functools import partial
from typing import Any

import torch
from monai.inferers.inferer import Inferer
from torch import Tensor, nn


def channels_last(tensor: Tensor) -> Tensor:
    """Images and convolution weights with their channels innermost; anything else unchanged."""
    layouts = {4: torch.channels_last, 5: torch.channels_last_3d}
    return tensor.to(memory_format=layouts[tensor.dim()]) if tensor.dim() in layouts else tensor


def _guarded(convolution: nn.Conv2d | nn.Conv3d, x: Tensor) -> Tensor:
    forward: Any = type(convolution).forward
    x = channels_last(x)
    if x.device.type != "cpu" or min(x.shape[2:]) > max(convolution.kernel_size) or max(convolution.kernel_size) == 1:
        return forward(convolution, x)
    with torch.autocast("cpu", enabled=False):
        return forward(convolution, x.float())


def on_device(network: nn.Module, device: torch.device | str) -> nn.Module:
    """Move a network to its device, channels last, and make it safe under bfloat16.

    On a CPU, torch 2.13 gives wrong bfloat16 weight gradients, and can corrupt memory, when a side of the map is no
    longer than the kernel. Those convolutions, which cost little, stay in float32.
    """
    for module in network.to(device).modules():
        if isinstance(module, nn.Conv2d | nn.Conv3d):
            module.weight.data = channels_last(module.weight.data)
            module.forward = partial(_guarded, module)  # type: ignore[method-assign]
    return network


def has_bfloat16(device: torch.device | str) -> bool:
    """Whether the hardware computes in bfloat16; emulating it is slower than float32."""
    if torch.device(device).type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.cpu._is_avx512_bf16_supported()


class MixedPrecisionInferer(Inferer):
    """One forward pass, under bfloat16 autocast if asked or else if the device has it; logits come back in float32."""

    def __init__(self, bfloat16: bool | None = None, device: torch.device | str = "cpu") -> None:
        self.bfloat16 = has_bfloat16(device) if bfloat16 is None else bool(bfloat16)

    def __call__(self, inputs: Tensor, network: Any, *args: Any, **kwargs: Any) -> Tensor:
        with torch.autocast(inputs.device.type, torch.bfloat16, enabled=self.bfloat16):
            return network(inputs, *args, **kwargs).float()
