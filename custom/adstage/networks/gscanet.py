"""GSCANet, the 3D network."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from adstage.networks.blocks3d import Bottleneck, GridPool, conv_norm

DEPTHS = (3, 4, 6, 3)


class GSCANet(nn.Module):
    """Sixteen self-calibrated bottlenecks, joined with numeric inputs in one linear layer.

    See doi:10.1038/s41598-024-74508-z.

    Args:
        in_channels: image channels; 0 leaves only the numeric inputs.
        numeric_features: graph measures and scores, already standardised.
        width: channels of the first stage; the paper's size is 64.
        stem_kernel, stem_stride: of the first convolution. A 2x2x2 pool follows it.
        strides: of the four stages.
        pooled: the grid that is flattened for the linear layer.

    Example:
        >>> GSCANet(numeric_features=2)(torch.rand(1, 10, 48, 10, 48), torch.rand(1, 2)).shape
        torch.Size([1, 2])
    """

    def __init__(
        self,
        *,
        in_channels: int = 10,
        num_classes: int = 2,
        numeric_features: int = 0,
        width: int = 8,
        groups: int = 2,
        stem_kernel: int = 3,
        stem_stride: int = 2,
        strides: Sequence[int] = (1, 2, 2, 2),
        pooled: Sequence[int] = (1, 1, 1),
        dropout: float = 0.2,
        self_calibration: bool = True,
        attention: bool = True,
    ) -> None:
        super().__init__()
        if width % (2 * groups):
            raise ValueError(f"width is {width}, but {groups} groups in each half need a multiple of {2 * groups}.")
        if not in_channels and not numeric_features:
            raise ValueError("GSCANet needs image channels, numeric features or both.")
        self.numeric_features = numeric_features
        self.stem_end, self.stem_stride = 2, stem_stride  # the stem's last layer in `features`
        self.features = None
        flat = 0
        if in_channels:
            channels = max(width, 16)
            layers = [conv_norm(in_channels, channels, stem_kernel, stride=stem_stride), nn.ReLU()]
            layers.append(nn.MaxPool3d(2, ceil_mode=True))
            for stage, (depth, stride) in enumerate(zip(DEPTHS, strides, strict=True)):
                for block in range(depth):
                    layers.append(
                        Bottleneck(
                            channels,
                            width << stage,
                            stride=1 if block else stride,
                            groups=groups,
                            self_calibration=self_calibration,
                            attention=attention,
                        )
                    )
                    channels = Bottleneck.expansion * width << stage
            self.features = nn.Sequential(*layers)
            self.pool = nn.Sequential(GridPool(pooled), nn.Flatten(), nn.Dropout(dropout))
            flat = channels * pooled[0] * pooled[1] * pooled[2]
        self.classifier = nn.Linear(flat + numeric_features, num_classes)

    def forward(self, image: Tensor, numeric: Tensor | None = None) -> Tensor:
        """Without ``numeric``, those inputs take their training mean, which is 0."""
        if numeric is None:
            numeric = image.new_zeros(image.shape[0], self.numeric_features)
        if self.features is None:
            return self.classifier(numeric)
        return self.classifier(torch.cat([self.pool(self.features(image)).float(), numeric], dim=1))
