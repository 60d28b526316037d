"""One or more networks with everything that was fitted around them."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from adstage.networks.gscanet import GSCANet


class WithNumeric(nn.Module):
    """Any image network, with numeric inputs joined at its last linear layer as GSCANet joins them."""

    def __init__(self, network: nn.Module, numeric_features: int, num_classes: int) -> None:
        super().__init__()
        self.network = network
        self.classifier = nn.Linear(numeric_features, num_classes) if numeric_features else None

    def forward(self, image: Tensor, numeric: Tensor) -> Tensor:
        logits = self.network(image)
        logits = logits[0] if isinstance(logits, tuple) else logits  # MONAI's ViT adds its hidden states
        return logits if self.classifier is None else logits + self.classifier(numeric)


class TissueModel(nn.Module):
    """A linear model of the tissue channels. Fitted after training, it only then gets a ``share`` of the logits."""

    weight: Tensor
    centre: Tensor
    share: Tensor

    def __init__(self, shape: Sequence[int], num_classes: int) -> None:
        super().__init__()
        self.register_buffer("weight", torch.zeros(num_classes, 2, *shape))
        self.register_buffer("centre", torch.zeros(2, *shape))
        self.register_buffer("share", torch.zeros(()))

    def forward(self, image: Tensor, logits: Tensor) -> Tensor:
        own = (image[:, -2:] - self.centre).flatten(1) @ self.weight.flatten(1).T
        return logits + self.share * (own - logits)


class Member(nn.Module):
    """A network, the scaling of its numeric inputs, its calibration, and its ``usual`` activation for Grad-CAM."""

    mean: Tensor
    scale: Tensor
    offset: Tensor
    temperature: Tensor
    usual: Tensor

    def __init__(self, network: nn.Module, numeric_features: int, num_classes: int, linear: Sequence[int]) -> None:
        super().__init__()
        self.linear = TissueModel(linear, num_classes) if linear else None
        self.fused = network if isinstance(network, GSCANet) else WithNumeric(network, numeric_features, num_classes)
        self.register_buffer("mean", torch.zeros(numeric_features))
        self.register_buffer("scale", torch.ones(numeric_features))
        self.register_buffer("offset", torch.zeros(num_classes))
        self.register_buffer("temperature", torch.ones(()))
        self.register_buffer("usual", torch.zeros(()))
        self.register_load_state_dict_pre_hook(Member._make_room)

    def _make_room(self, weights: dict[str, Tensor], prefix: str, *_: object) -> None:
        """The shape of ``usual`` follows from the views, which the constructor is not told of."""
        self.usual = self.usual.new_zeros(weights.get(f"{prefix}usual", self.usual).shape)

    @property
    def network(self) -> nn.Module:
        return self.fused if isinstance(self.fused, GSCANet) else self.fused.network

    def standardise(self, numeric: Tensor) -> Tensor:
        """A missing value takes the training mean."""
        return torch.where(numeric.isnan(), 0.0, (numeric - self.mean) / self.scale)

    def forward(self, image: Tensor, numeric: Tensor) -> Tensor:
        logits = self.fused(image, self.standardise(numeric)).float()
        return ((logits if self.linear is None else self.linear(image, logits)) + self.offset) / self.temperature


class Classifier(nn.Module):
    """The mean of its members' calibrated logits, for a batch of views.

    Args:
        tissue: add fluid and grey-matter channels, computed from the first channel.
        min_side: pad shorter sides with zeros, for networks that halve their input many times.
        linear: the shape of a padded view, to give each member a linear model of those two channels.
    """

    def __init__(
        self,
        network: Callable[[], nn.Module],
        *,
        num_classes: int,
        numeric_features: int = 0,
        members: int = 1,
        tissue: bool = False,
        min_side: int = 0,
        linear: Sequence[int] = (),
    ) -> None:
        super().__init__()
        self.numeric_features, self.tissue, self.min_side = numeric_features, tissue, min_side
        self.members = nn.ModuleList(Member(network(), numeric_features, num_classes, linear) for _ in range(members))

    def each_member(self) -> list[Member]:
        return [member for member in self.members if isinstance(member, Member)]

    def channels(self, image: Tensor) -> Tensor:
        """Views as the members read them."""
        if self.tissue:
            centred = 2 * image[:, :1] - 1
            image = torch.cat([image, (-centred).clamp(min=0), (1 - centred.abs()).clamp(min=0)], 1)
        if min(image.shape[2:]) < self.min_side:
            image = F.pad(image, [pad for side in image.shape[:1:-1] for pad in (0, max(self.min_side - side, 0))])
        return image

    def forward(self, image: Tensor, numeric: Tensor | None = None) -> Tensor:
        if numeric is None:
            numeric = image.new_full((image.shape[0], self.numeric_features), torch.nan)
        image = self.channels(image)
        return torch.stack([member(image, numeric) for member in self.members]).mean(0)
