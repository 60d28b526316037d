"""One or more networks with everything that was fitted around them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from adstage.networks.gscanet import GSCANet
from adstage.networks.stack import Stack
from adstage.networks.tissue import TissueModel, with_tissue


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


class Member(nn.Module):
    """A network, the scaling of its numeric inputs, and what was fitted after it. Here those are only buffers."""

    mean: Tensor
    scale: Tensor
    offset: Tensor
    temperature: Tensor
    reference_activation: Tensor

    def __init__(
        self,
        network: nn.Module,
        numeric_features: int,
        num_classes: int,
        linear: Sequence[int],
        stack: Mapping[str, Any] | None,
    ) -> None:
        super().__init__()
        self.linear = TissueModel(linear, num_classes) if linear else None
        self.stack = Stack(num_classes, **stack) if stack else None
        self.joined = 0 if stack else numeric_features  # how many numeric inputs the network's own last layer reads
        self.fused = network if isinstance(network, GSCANet) else WithNumeric(network, self.joined, num_classes)
        self.register_buffer("mean", torch.zeros(numeric_features))
        self.register_buffer("scale", torch.ones(numeric_features))
        self.register_buffer("offset", torch.zeros(num_classes))
        self.register_buffer("temperature", torch.ones(()))
        self.register_buffer("reference_activation", torch.zeros(()))
        self.register_load_state_dict_pre_hook(Member._make_room)

    def _make_room(self, weights: dict[str, Tensor], prefix: str, *_: object) -> None:
        """The shape of the reference follows from the views, which the constructor is not told of."""
        name = f"{prefix}reference_activation"
        if f"{prefix}usual" in weights:  # its name before format 3
            weights[name] = weights.pop(f"{prefix}usual")
        self.reference_activation = self.mean.new_zeros(weights.get(name, self.reference_activation).shape)

    @property
    def network(self) -> nn.Module:
        return self.fused if isinstance(self.fused, GSCANet) else self.fused.network

    @property
    def numeric_head(self) -> tuple[Tensor, Tensor]:
        """The weights of the numeric inputs in the last layer, and its bias. Writing to them changes the layer."""
        head = self.fused.get_submodule("classifier")
        return head.get_parameter("weight").data[:, -len(self.mean) :], head.get_parameter("bias").data

    def standardise(self, numeric: Tensor) -> Tensor:
        """A missing value takes the training mean."""
        return torch.where(numeric.isnan(), 0.0, (numeric - self.mean) / self.scale)

    def finish(self, logits: Tensor, numeric: Tensor) -> Tensor:
        """From the logits of the network and the linear model to the member's own. For one scan, this is affine."""
        if self.stack is not None:
            logits = self.stack(logits, numeric, self.standardise(numeric))
        return (logits + self.offset) / self.temperature

    def image_logits(self, image: Tensor, numeric: Tensor) -> Tensor:
        logits = self.fused(image, self.standardise(numeric)[:, : self.joined]).float()
        return logits if self.linear is None else self.linear(image, logits)

    def forward(self, image: Tensor, numeric: Tensor) -> Tensor:
        return self.finish(self.image_logits(image, numeric), numeric)


class Classifier(nn.Module):
    """The mean of its members' calibrated logits, for a batch of views.

    Args:
        tissue: add fluid and grey-matter channels, computed from the first channel.
        min_side: pad shorter sides with zeros, for networks that halve their input many times.
        linear: the shape of a padded view, to give each member a linear model of those two channels.
        stack: the arguments of a ``Stack``, which then reads the numeric inputs in place of the network.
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
        stack: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__()
        self.numeric_features, self.tissue, self.min_side = numeric_features, tissue, min_side
        self.members = nn.ModuleList(
            Member(network(), numeric_features, num_classes, linear, stack) for _ in range(members)
        )

    def each_member(self) -> list[Member]:
        return [member for member in self.members if isinstance(member, Member)]

    def channels(self, image: Tensor) -> Tensor:
        """Views as the members read them."""
        if self.tissue:
            image = with_tissue(image)
        if min(image.shape[2:]) < self.min_side:
            image = F.pad(image, [pad for side in image.shape[:1:-1] for pad in (0, max(self.min_side - side, 0))])
        return image

    def forward(self, image: Tensor, numeric: Tensor | None = None) -> Tensor:
        if numeric is None:
            numeric = image.new_full((image.shape[0], self.numeric_features), torch.nan)
        image = self.channels(image)
        return torch.stack([member(image, numeric) for member in self.members]).mean(0)
