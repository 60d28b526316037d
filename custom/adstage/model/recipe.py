"""Everything that inference must know to treat a scan as training did."""

from dataclasses import dataclass, field
from typing import Any

from adstage.features.connectivity import GLOBAL_MEASURES, NODAL_MEASURES
from adstage.features.layout import Layout
from adstage.features.views import T1W, TEXTURES
from adstage.model.known import Known

INPUTS = ("t1", "texture", "fc", "scores")


@dataclass(frozen=True)
class Recipe:
    kind: str  # pictures, partial or whole
    classes: list[str]
    inputs: list[str]
    layout: Layout
    t1_steps: list[dict[str, Any]]
    texture: dict[str, Any] = field(default_factory=dict)
    bold: dict[str, Any] = field(default_factory=dict)
    scores: list[str] = field(default_factory=list)
    nodal: bool = False
    tissue: bool = False
    linear: float = 0.0  # the share of a linear model of the tissue channels in the logits
    min_side: int = 0
    split: str = "person"
    simulated: bool = False
    image_kind: str = T1W
    known: Known = field(default_factory=Known)  # learned once the people are split

    @property
    def channel_names(self) -> list[str]:
        return ["T1w"] * ("t1" in self.inputs) + list(TEXTURES) * ("texture" in self.inputs)

    @property
    def network_channels(self) -> int:
        return len(self.channel_names) + 2 * self.tissue

    @property
    def network_shape(self) -> list[int]:
        return [max(side, self.min_side) for side in self.layout.view_shape]

    @property
    def graph_names(self) -> list[str]:
        return [*GLOBAL_MEASURES, *NODAL_MEASURES * self.nodal] if "fc" in self.inputs else []

    @property
    def numeric_names(self) -> list[str]:
        return self.graph_names + self.scores

    def __str__(self) -> str:
        inputs = ", ".join(f"scores ({', '.join(self.scores)})" if name == "scores" else name for name in self.inputs)
        kind = {"partial": "partial volume", "whole": "whole brain"}.get(self.kind, self.kind)
        kind += f" of {self.image_kind} images" * (self.image_kind != T1W)
        return f"{kind}: {self.layout}; inputs {inputs}; classes {', '.join(self.classes)}"
