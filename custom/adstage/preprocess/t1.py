"""A T1w scan in template space, computed once."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from adstage.blueprint import Blueprint
from adstage.errors import ScanError
from adstage.preprocess import gate
from adstage.preprocess.background import with_dark_background
from adstage.preprocess.cache import Cache, Computed, stamp
from adstage.preprocess.geometry import Grid, Volume, bounding_box
from adstage.preprocess.reading import read_volume
from adstage.preprocess.transforms import apply_step, is_own


@dataclass(frozen=True)
class Aligned:
    """A brain in template millimetres, and the way back to the scan."""

    brain: Volume
    facts: dict[str, Any]  # affine, shape, transform, quality, warnings, source, blank_slices

    @property
    def field(self) -> Grid:
        return field_of(self.facts)

    def admitted(self, region: Grid | None = None) -> Aligned:
        """The same with the gate's figures and warnings. Raises ScanError if it does not pass."""
        figures, warnings = gate.admit(self.brain, self.field, region)
        if region is not None:
            gate.check_slices(self.facts["blank_slices"], self.field, region)
        found = {"quality": self.facts["quality"] | figures, "warnings": self.facts["warnings"] + warnings}
        return replace(self, facts=self.facts | found)

    def finished(self, steps: Sequence[Blueprint]) -> Aligned:
        """After the steps that follow adstage's last. They come after the gate, and apply in template space too."""
        if not (finishing := steps[len(_aligning(steps)) :]):
            return self
        data: dict[str, Any] = {"image": self.brain, "mask": self.brain.data != 0}
        for step in finishing:
            data = apply_step(step, data)
        return replace(self, brain=data["image"])


def _aligning(steps: Sequence[Blueprint]) -> Sequence[Blueprint]:
    """The steps up to adstage's last."""
    return steps[: max((place for place, step in enumerate(steps, 1) if is_own(step)), default=0)]


def field_of(facts: dict[str, Any]) -> Grid:
    """A scan's own voxels, placed in template millimetres."""
    return Grid(np.linalg.inv(facts["transform"]) @ np.array(facts["affine"]), tuple(facts["shape"]))


def _run(path: Path, steps: Sequence[Blueprint], device: torch.device | str, t1w: bool = True) -> Aligned:
    loaded = read_volume(path)
    head = loaded.volume
    if t1w:
        head = with_dark_background(head)
        gate.check_intensities(head)
    data: dict[str, Any] = {"image": head.holding(head.data.to(device)), "field": head.grid}
    data |= {"transform": np.eye(4), "quality": {}, "warnings": loaded.warnings}
    with torch.no_grad():
        for step in steps:  # not through Compose, which would log a refusal as a crash
            data = apply_step(step, data)
    facts = {"affine": head.affine.tolist(), "shape": list(head.grid.shape), "transform": data["transform"].tolist()}
    facts |= {"quality": data["quality"], "warnings": data["warnings"], "source": loaded.source}
    facts["blank_slices"] = gate.blank_slices(head)
    return Aligned(data["image"].holding(data["image"].data.cpu()), facts)


def aligned_image(path: Path, *, space: str) -> Aligned:
    """An image of another kind than T1w, which someone else must have aligned. Raises ScanError."""
    if space != "mni":
        raise ScanError("only a T1w can be aligned here; give this image in template space, and set space to mni")
    return _run(path, (), "cpu", t1w=False)


def aligned_t1(
    path: Path, *, space: str, steps: Sequence[Blueprint], cache: Cache, device: torch.device | str = "cpu"
) -> Aligned:
    """The scan as it is if its space is ``mni``, or else after the ``steps`` that align it. Raises ScanError."""
    if space == "mni" or not path.exists():
        return _run(path, (), "cpu")
    steps = _aligning(steps)

    def compute() -> Computed:
        try:
            result = _run(path, steps, device)
        except (torch.linalg.LinAlgError, np.linalg.LinAlgError, IndexError) as error:
            raise ScanError("no brain could be aligned to the template: this is not a T1w head") from error
        brain = result.brain.cropped(bounding_box(result.brain.data != 0, margin=1))
        return {"brain": brain.data.half().numpy(), "affine": brain.affine}, result.facts

    entry = cache.get(("t1", stamp([path]), steps), compute)
    return Aligned(Volume(torch.from_numpy(entry["brain"].astype(np.float32)), np.array(entry["affine"])), entry.facts)
