"""The blocks of X-FASNet (doi:10.3389/fneur.2025.1630838)."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval


def conv_norm(channels_in: int, channels_out: int, kernel: int, *, stride: int = 1, groups: int = 1) -> nn.Sequential:
    """A padded convolution and its batch norm."""
    convolution = nn.Conv2d(channels_in, channels_out, kernel, stride, kernel // 2, groups=groups, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(channels_out))


class ScalePath(nn.Module):
    """One path of the dual-scale stem: a convolution, then an inverted residual of the same kernel."""

    def __init__(self, channels_in: int, channels: int, *, kernel: int, stride: int, expansion: int = 2) -> None:
        super().__init__()
        wide = channels * expansion
        self.entry = nn.Sequential(conv_norm(channels_in, channels, kernel, stride=stride), nn.ReLU6())
        self.residual = nn.Sequential(
            conv_norm(channels, wide, 1),
            nn.ReLU6(),
            conv_norm(wide, wide, kernel, groups=wide),
            nn.ReLU6(),
            conv_norm(wide, channels, 1),
        )

    def forward(self, x: Tensor) -> Tensor:
        x = self.entry(x)
        return x + self.residual(x)


class RepVGGBlock(nn.Module):
    """3x3, 1x1 and identity, each with batch norm, summed (Ding et al. 2021, arXiv:2101.03697)."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.wide = conv_norm(channels, channels, 3)
        self.point = conv_norm(channels, channels, 1)
        self.identity = nn.BatchNorm2d(channels)

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.wide(x) + self.point(x) + self.identity(x))

    @torch.no_grad()
    def folded(self) -> nn.Module:
        """The single 3x3 convolution that computes what this block does in evaluation mode."""
        self.eval()
        channels = self.identity.num_features
        unit = nn.Conv2d(channels, channels, 1, bias=False, device=self.identity.weight.device).eval()
        nn.init.dirac_(unit.weight)
        merged = fuse_conv_bn_eval(*self.wide)
        for branch in (fuse_conv_bn_eval(*self.point), fuse_conv_bn_eval(unit, self.identity)):
            merged.weight += F.pad(branch.weight, (1, 1, 1, 1))
            merged.bias += branch.bias
        return nn.Sequential(merged, nn.ReLU())


class CrossScaleFusion(nn.Module):
    """Two 1x1 branches, one followed by three RepVGG blocks, added."""

    def __init__(self, channels_in: int, channels: int) -> None:
        super().__init__()
        self.short = nn.Sequential(conv_norm(channels_in, channels, 1), nn.ReLU())
        self.long = nn.Sequential(
            conv_norm(channels_in, channels, 1), nn.ReLU(), *(RepVGGBlock(channels) for _ in range(3))
        )

    def forward(self, x: Tensor) -> Tensor:
        return self.short(x) + self.long(x)


class ReducedAttention(nn.Module):
    """Multi-head attention over keys reduced by a strided depthwise convolution (CMT, arXiv:2107.06263).

    The score bias is learned for each offset between key cells, so any input size works.
    """

    def __init__(self, channels: int, *, heads: int = 2, reduction: int = 3, reach: int = 6) -> None:
        super().__init__()
        self.heads, self.reduction, self.reach = heads, reduction, reach
        self.local = nn.Sequential(
            nn.Conv2d(channels, channels, 1), nn.Conv2d(channels, channels, 3, padding=1, groups=channels)
        )
        self.norm_in = nn.LayerNorm(channels)
        self.reduce = nn.Conv2d(channels, channels, reduction, reduction, groups=channels)
        self.query = nn.Linear(channels, channels)
        self.key_value = nn.Linear(channels, 2 * channels)
        self.bias = nn.Parameter(torch.zeros(heads, 2 * reach + 1, 2 * reach + 1))
        self.norm_out = nn.LayerNorm(channels)
        self.project = nn.Linear(channels, channels)

    def _offsets(self, queries: int, keys: int) -> Tensor:
        cell = torch.arange(queries, device=self.bias.device) // self.reduction
        offset = cell[:, None] - torch.arange(keys, device=self.bias.device)
        return offset.clamp(-self.reach, self.reach) + self.reach

    def forward(self, x: Tensor) -> Tensor:
        batch, channels, height, width = x.shape
        tokens = self.norm_in(self.local(x).permute(0, 2, 3, 1))
        padding = (0, -width % self.reduction, 0, -height % self.reduction)
        reduced = self.reduce(F.pad(tokens.permute(0, 3, 1, 2), padding))
        rows, columns = self._offsets(height, reduced.shape[2]), self._offsets(width, reduced.shape[3])
        bias = self.bias[:, rows[:, None, :, None], columns[None, :, None, :]].reshape(self.heads, height * width, -1)

        depth = channels // self.heads
        query = self.query(tokens).reshape(batch, -1, self.heads, depth).transpose(1, 2)
        pairs = self.key_value(reduced.permute(0, 2, 3, 1)).reshape(batch, -1, 2, self.heads, depth)
        key, value = pairs.permute(2, 0, 3, 1, 4).unbind(0)
        scores = (query * depth**-0.5) @ key.transpose(-1, -2) + bias.to(query.dtype)
        attended = (scores.softmax(-1) @ value).transpose(1, 2).reshape(batch, height, width, channels)
        return x + self.project(self.norm_out(tokens + attended)).permute(0, 3, 1, 2)
