"""A scan as a recipe has prepared it."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from nibabel.affines import voxel_sizes

from adstage.anatomy.volumes import Measurement
from adstage.cohort.scans import Scan
from adstage.preprocess.cache import Entry


@dataclass
class Prepared:
    """A scan ready for the network, or with the ``status`` that says why not."""

    scan: Scan
    status: str = "ok"
    warnings: list[str] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)
    image: Entry | None = None
    functional: Entry | None = None
    numeric: list[float] = field(default_factory=list)
    measured: Measurement | None = None  # within the recipe's region
    volumes: list[float] = field(default_factory=list)  # the recipe's, for the baselines
    weight: float = 1.0  # in training

    @property
    def views(self) -> int:
        return self.image.facts["views"] if self.image else 1

    @property
    def voxel_mm(self) -> float:
        """The longest side of the scan's own voxels; 0 for anything but a volume."""
        if self.image is None or self.scan.is_picture:
            return 0.0
        return round(float(voxel_sizes(np.array(self.image.facts["affine"])).max()), 2)

    @property
    def content(self) -> str:
        """A hash that is equal for copies of one scan."""
        source = self.image or self.functional
        return source.facts["content"] if source else self.scan.name


def usable(items: Sequence[Prepared]) -> list[Prepared]:
    return [item for item in items if item.status == "ok"]
