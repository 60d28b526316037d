"""X-FASNet, the 2D network."""

import torch
from torch import Tensor, nn

from adstage.networks.blocks2d import CrossScaleFusion, ReducedAttention, RepVGGBlock, ScalePath
from adstage.networks.norm import BatchNorm

VARIANTS = {  # kernels of the stem's paths, fusion, attention
    "small": ((5,), False, False),
    "large": ((7,), False, False),
    "dual": ((5, 7), False, False),
    "fusion": ((5, 7), True, False),
    "attention": ((5, 7), False, True),
    "full": ((5, 7), True, True),
}


class XFASNet(nn.Module):
    """Dual-scale stem, cross-scale fusion, attention and a small MLP (doi:10.3389/fneur.2025.1630838).

    Args:
        variant: a row of the paper's ablation; see ``VARIANTS``.
        width: channels of each stem path; later blocks have four times as many.
        stride: of the stem's first convolution. A 2x2 pool follows the stem.
        pooled: side of the grid that is flattened for the MLP.

    Example:
        >>> XFASNet(num_classes=4)(torch.rand(2, 1, 168, 168)).shape
        torch.Size([2, 4])
    """

    def __init__(
        self,
        *,
        in_channels: int = 1,
        num_classes: int = 2,
        variant: str = "full",
        width: int = 16,
        stride: int = 4,
        pooled: int = 7,
        hidden: int = 256,
        dropout: float = 0.2,
    ) -> None:
        super().__init__()
        if variant not in VARIANTS:
            raise ValueError(f"variant is {variant!r}; choose one of {', '.join(VARIANTS)}.")
        self.num_classes = num_classes
        if not in_channels:  # the classifier's numeric inputs are then all that there is
            self.features: nn.Module | None = None
            return
        kernels, fusion, attention = VARIANTS[variant]
        self.paths = nn.ModuleList(ScalePath(in_channels, width, kernel=k, stride=stride) for k in kernels)
        self.stem_end, self.stem_stride = 0, stride  # the stem's last layer in `features`
        joined = width * len(kernels)
        channels = 4 * width if fusion else joined
        self.features = nn.Sequential(
            nn.AvgPool2d(2, ceil_mode=True),
            CrossScaleFusion(joined, channels) if fusion else nn.Identity(),
            ReducedAttention(channels) if attention else nn.Identity(),
        )
        self.head = nn.Sequential(
            nn.AdaptiveAvgPool2d(pooled),
            nn.Flatten(),
            BatchNorm(channels * pooled**2, eps=0.01, affine=False),  # takes out what all brains have in each place
            nn.Dropout(dropout),
            nn.Linear(channels * pooled**2, hidden),
            BatchNorm(hidden),
            nn.ReLU(),
            nn.Linear(hidden, num_classes),
        )

    def forward(self, image: Tensor) -> Tensor:
        if self.features is None:
            return image.new_zeros(len(image), self.num_classes)
        return self.head(self.features(torch.cat([path(image) for path in self.paths], dim=1)))


def fold_repvgg(network: nn.Module) -> nn.Module:
    """Replace every RepVGG block of ``network``, in place, by its single convolution. For inference only."""
    for parent in list(network.modules()):
        for name, child in parent.named_children():
            if isinstance(child, RepVGGBlock):
                setattr(parent, name, child.folded())
    return network.eval()
