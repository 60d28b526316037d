"""The blocks of GSCANet (doi:10.1038/s41598-024-74508-z)."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from adstage.networks.norm import BatchNorm


def conv_norm(channels_in: int, channels_out: int, kernel: int, *, stride: int = 1, groups: int = 1) -> nn.Sequential:
    """A padded convolution and its batch norm."""
    convolution = nn.Conv3d(channels_in, channels_out, kernel, stride, kernel // 2, groups=groups, bias=False)
    return nn.Sequential(convolution, BatchNorm(channels_out))


class SelfCalibratedConv(nn.Module):
    """Self-calibrated convolution (Liu et al., CVPR 2020) in groups.

    Half the channels pass through K1. The other half gate their own K3 response by a pooled view of themselves (K2).
    """

    def __init__(self, channels: int, *, stride: int, groups: int, rate: int = 4) -> None:
        super().__init__()
        half = channels // 2
        self.rate = rate
        self.k1 = conv_norm(half, half, 3, stride=stride, groups=groups)
        self.k2 = conv_norm(half, half, 3, groups=groups)
        self.k3 = conv_norm(half, half, 3, groups=groups)
        self.k4 = conv_norm(half, half, 3, stride=stride, groups=groups)

    def forward(self, x: Tensor) -> Tensor:
        plain, gated = x.chunk(2, dim=1)
        size = gated.shape[2:]
        # Pooled in float32: the CPU has no bfloat16 kernel for it.
        pooled = F.avg_pool3d(gated.float(), [min(self.rate, side) for side in size])
        gate = torch.sigmoid(gated + F.interpolate(self.k2(pooled), size=size))
        return torch.cat([self.k1(plain), self.k4(self.k3(gated) * gate)], dim=1)


class CoordinateAttention(nn.Module):
    """One gate for each position along each axis (Hou et al., CVPR 2021), in three dimensions."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        squeezed = max(8, channels // 32)
        self.squeeze = nn.Linear(channels, squeezed)  # a linear layer over a strip is its 1x1 convolution
        self.norm = BatchNorm(squeezed)
        self.gates = nn.ModuleList(nn.Linear(squeezed, channels) for _ in range(3))

    def forward(self, x: Tensor) -> Tensor:
        voxels = x.movedim(1, -1)
        plane = voxels.mean(1)
        strips = torch.cat([voxels.mean((2, 3)), plane.mean(2), plane.mean(1)], dim=1)
        squeezed = self.squeeze(strips)
        shared = F.hardswish(self.norm(squeezed.flatten(0, 1))).view_as(squeezed)
        a, b, c = (torch.sigmoid(g(s)) for g, s in zip(self.gates, shared.split(list(x.shape[2:]), 1), strict=True))
        return (voxels * (a[:, :, None] * b[:, None])[:, :, :, None] * c[:, None, None]).movedim(-1, 1)


class GridPool(nn.Module):
    """Adaptive average pooling as one matrix product an axis, since ONNX has no such operator in 3D."""

    def __init__(self, sides: Sequence[int]) -> None:
        super().__init__()
        self.sides = sides

    def forward(self, x: Tensor) -> Tensor:
        voxels = x.movedim(1, -1)  # this way round, the gradient keeps its channels innermost
        for axis, side in enumerate(self.sides, 1):
            weights = F.adaptive_avg_pool1d(torch.eye(voxels.shape[axis], device=x.device), side).T
            voxels = (weights @ voxels.flatten(axis + 1)).unflatten(-1, voxels.shape[axis + 1 :])
        return voxels.movedim(-1, 1)


class Bottleneck(nn.Module):
    """A residual bottleneck whose 3x3x3 convolution is self-calibrated and followed by coordinate attention."""

    expansion = 4

    def __init__(
        self, channels_in: int, channels: int, *, stride: int, groups: int, self_calibration: bool, attention: bool
    ) -> None:
        super().__init__()
        channels_out = channels * self.expansion
        restore = conv_norm(channels, channels_out, 1)
        nn.init.zeros_(restore[1].get_parameter("weight"))  # each block starts as the identity
        self.residual = nn.Sequential(
            conv_norm(channels_in, channels, 1),
            nn.ReLU(),
            SelfCalibratedConv(channels, stride=stride, groups=groups)
            if self_calibration
            else conv_norm(channels, channels, 3, stride=stride),
            nn.ReLU(),
            CoordinateAttention(channels) if attention else nn.Identity(),
            restore,
        )
        same = stride == 1 and channels_in == channels_out
        self.shortcut = nn.Identity() if same else conv_norm(channels_in, channels_out, 1, stride=stride)

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.shortcut(x) + self.residual(x))
