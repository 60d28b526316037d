"""Everything that inference must know to treat a scan as training did."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from monai.transforms.compose import Compose

from adstage.blueprint import Blueprint
from adstage.data.prepared import Prepared
from adstage.data.views import Sample, Views
from adstage.errors import InputError, one_line, root_cause
from adstage.features.connectivity import GLOBAL_MEASURES, NODAL_MEASURES
from adstage.features.layout import Layout
from adstage.features.views import T1W, TEXTURES
from adstage.model.known import Known
from adstage.networks.tissue import TISSUES
from adstage.preprocess.geometry import Grid

INPUTS = ("t1", "texture", "fc", "volumes", "scores")


@dataclass(frozen=True)
class Recipe:
    kind: str  # pictures, partial or whole
    classes: list[str]
    inputs: list[str]
    layout: Layout
    t1_steps: list[Blueprint]
    texture: dict[str, Any] = field(default_factory=dict)
    bold: dict[str, Any] = field(default_factory=dict)
    scores: list[str] = field(default_factory=list)
    transforms: list[Blueprint] = field(default_factory=list)  # of each view
    nodal: bool = False
    tissue: bool = False
    linear: float = 0.0  # the share of a linear model of the tissue channels in the logits
    grading: float = 0.0  # how far clinical scores graded the training targets
    min_side: int = 0
    split: str = "person"
    simulated: bool = False
    image_kind: str = T1W
    volumes: list[str] = field(default_factory=list)  # what is measured, for the baselines and perhaps as inputs
    own_reference: bool = False  # whether centiles come from its training controls
    meanings: dict[str, str] = field(default_factory=dict)  # of the classes, for reports
    teacher: list[str] = field(default_factory=list)  # columns that graded the targets, beside the scores
    young_below: float = 0.0  # the age under which controls were set apart in training
    structures: list[str] = field(default_factory=list)  # measured on the model's own image, and stacked with it
    age_curve: bool = False  # whether age and sex are optional inputs
    known: Known = field(default_factory=Known)  # learned once the people are split

    @property
    def channel_names(self) -> list[str]:
        channels = {"t1": ["T1w"], "texture": TEXTURES}
        return [name for kind, names in channels.items() if kind in self.inputs for name in names]

    @property
    def view_shape(self) -> tuple[int, ...]:
        """The channels and sides of a view as it is cached."""
        return (len(self.channel_names), *self.layout.view_shape)

    @property
    def transform(self) -> Compose:
        return Compose([blueprint.build() for blueprint in self.transforms])

    def example(self) -> Sample:
        """A sample of noise from a scan without a label, always the same."""
        random = torch.Generator().manual_seed(0)
        return {
            "image": torch.rand(self.view_shape, generator=random),
            "numeric": torch.rand(len(self.numeric_names), generator=random),
            "label": torch.tensor(-1),
            "target": torch.zeros(len(self.classes)),
            "scan": "example",
        }

    @cached_property
    def input_shape(self) -> tuple[int, ...]:
        """The channels and sides of a view after the transforms. Raises InputError if they cannot be applied."""
        if not self.transforms:
            return self.view_shape
        transform, before = self.transform, self.example()
        names = ", ".join(blueprint.name for blueprint in self.transforms)
        try:
            after = transform(self.example())
            shape = tuple(after["image"].shape)
            kept = all(torch.as_tensor(after[key]).tolist() == before[key].tolist() for key in ("numeric", "label"))
        except (RuntimeError, KeyError, TypeError) as error:
            raise InputError(
                f"{names} cannot transform a sample whose image has the shape {list(self.view_shape)}: "
                f"{one_line(root_cause(error))}"
            ) from error
        if not kept or len(shape) != len(self.view_shape):
            raise InputError(f"{names} must change only the image, and keep its number of dimensions.")
        return shape

    @property
    def network_channels(self) -> int:
        return self.input_shape[0] + (TISSUES if self.tissue else 0)

    @property
    def network_shape(self) -> list[int]:
        return [max(side, self.min_side) for side in self.input_shape[1:]]

    @property
    def graph_names(self) -> list[str]:
        if "fc" not in self.inputs:
            return []
        return [*GLOBAL_MEASURES, *NODAL_MEASURES] if self.nodal else list(GLOBAL_MEASURES)

    @property
    def volume_names(self) -> list[str]:
        return [f"{name.replace('_', ' ')} volume" for name in self.volumes] if "volumes" in self.inputs else []

    @property
    def structure_names(self) -> list[str]:
        return [f"size of the {name.replace('_', ' ')}" for name in self.structures]

    @property
    def numeric_names(self) -> list[str]:
        person = ["age", "sex"] if self.age_curve else []
        return self.graph_names + self.volume_names + self.scores + self.structure_names + person

    @property
    def is_stacked(self) -> bool:
        """Whether the numeric inputs join the network after its training, rather than in its last layer."""
        return bool(self.structures) or self.age_curve

    @property
    def stack_arguments(self) -> dict[str, Any] | None:
        others = len(self.graph_names + self.volume_names + self.scores)
        arguments = {"others": others, "structures": len(self.structures), "age_curve": self.age_curve}
        return arguments if self.is_stacked else None

    @property
    def reads_t1w_volumes(self) -> bool:
        return self.layout.affine is not None and self.image_kind == T1W

    @property
    def measured_region(self) -> Grid | None:
        """A model of slabs measures only that slab of any scan."""
        return self.layout.grid if self.kind == "partial" else None

    def views(self, items: Sequence[Prepared], *, graded: bool = False) -> Views:
        """The samples of these scans, before ``transform``. Only training has ``graded`` targets, and weights."""
        return Views(
            items if graded else [replace(item, weight=1.0) for item in items],
            classes=self.classes,
            shape=self.view_shape,
            numeric_features=len(self.numeric_names),
            grading=self.grading if graded else 0.0,
            teacher=self.teacher,
        )

    def views_without_age(self, items: Sequence[Prepared]) -> Views:
        """The transformed samples of a model with an age curve, as if no age and no sex had been given."""
        ageless = [replace(item, numeric=[*item.numeric[:-2], math.nan, math.nan]) for item in items]
        return self.views(ageless).through(self.transform)

    def __str__(self) -> str:
        inputs = ", ".join(f"scores ({', '.join(self.scores)})" if name == "scores" else name for name in self.inputs)
        inputs = ", ".join([inputs, *self.structure_names, *(["age and sex if given"] if self.age_curve else [])])
        kind = {"partial": "partial volume", "whole": "whole brain"}.get(self.kind, self.kind)
        if self.image_kind != T1W:
            kind += f" of {self.image_kind} images"
        views = ", then ".join([str(self.layout), *(blueprint.name for blueprint in self.transforms)])
        return f"{kind}: {views}; inputs {inputs}; classes {', '.join(self.classes)}"
