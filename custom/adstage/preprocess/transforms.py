"""The T1w pipeline as MONAI dictionary transforms.

They pass on ``image`` (a Volume), ``mask``, ``transform`` (template to scan millimetres), ``field`` (the scan's own
grid), ``quality`` and ``warnings``. Each is a dataclass, so a model stores even the arguments left at their defaults.
"""

from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import torch
from monai.data.meta_tensor import MetaTensor
from monai.transforms.transform import Transform

from adstage.blueprint import Blueprint
from adstage.errors import InputError, one_line
from adstage.preprocess import correction, quality
from adstage.preprocess.geometry import Volume, bounding_box, quantiles
from adstage.preprocess.mask import UPRIGHT, find_brain
from adstage.preprocess.registration import find_pose, to_template
from adstage.preprocess.template import GRID

Sample = dict[str, Any]


@dataclass(frozen=True)
class MaskBraind(Transform):
    """Find the brain, crop to it, and note its rough pose."""

    threshold: float = 0.5

    def __call__(self, data: Sample) -> Sample:
        head = data["image"]
        quality.check_field_of_view(head.grid)
        quality.check_signal(head)
        if head.grid.spacing.min() < 0.67:
            head = head.coarser(1.0)
        floor, top = quantiles(head.data, 0.02, 0.999)
        head = head.holding(((head.data - floor) / max(top - floor, 1e-30)).clamp(0, 4))
        probability, pose = find_brain(head)
        head = head.cropped(head.grid.box_around(UPRIGHT.moved(pose).corners))
        mask = probability.on(head.grid).data > self.threshold
        box = bounding_box(mask, margin=3)
        return data | {"image": head.cropped(box), "mask": mask[box].contiguous(), "transform": pose}


@dataclass(frozen=True)
class CorrectBiasd(Transform):
    """Divide out the coil's smooth gain."""

    degree: int = 3

    def __call__(self, data: Sample) -> Sample:
        head = data["image"]
        gain = correction.bias_field(head.data, data["mask"], degree=self.degree)
        return data | {"image": head.holding(head.data / gain)}


@dataclass(frozen=True)
class Denoised(Transform):
    """Non-local means, at a strength that follows the measured noise."""

    strength: float = 1.0

    def __call__(self, data: Sample) -> Sample:
        head = data["image"]
        sigma = correction.noise_level(head.data, data["mask"])
        return data | {"image": head.holding(correction.denoise(head.data, sigma, strength=self.strength))}


@dataclass(frozen=True)
class AlignToTemplated(Transform):
    """A 12-parameter affine to MNI152 at 1 mm, retried from every orientation when the fit is poor."""

    retry_below: float = 0.85

    def __call__(self, data: Sample) -> Sample:
        head = data["image"]
        white = quantiles(head.data[data["mask"]], 0.9)[0]  # fat and vessels above it would pull the fit
        brain = head.holding(head.data.clamp(max=white) * data["mask"])

        def refine(start: np.ndarray) -> tuple[np.ndarray, float]:
            nearer, _ = to_template(brain, start[None], spacing=4, count=15_000)
            return to_template(brain, nearer[None], spacing=2, count=50_000)

        transform, fit = refine(data["transform"])
        if fit < self.retry_below:
            retried = refine(find_pose(brain, anywhere=True)[0])
            transform, fit = max((transform, fit), retried, key=lambda found: found[1])
        back = np.linalg.inv(transform)
        mask = head.holding(data["mask"]).moved(back).on(GRID).data > 0.5
        aligned = head.moved(back).on(GRID)
        return data | {"image": aligned.holding(aligned.data * mask), "mask": mask, "transform": transform}


@dataclass(frozen=True)
class ScaleToWhiteMatterd(Transform):
    """Scale intensities so that white matter is 1."""

    def __call__(self, data: Sample) -> Sample:
        brain = data["image"]
        return data | {"image": brain.holding(brain.data / correction.tissue_levels(brain.data[data["mask"]])[2])}


@dataclass(frozen=True)
class MeasureNoised(Transform):
    """Note the signal to noise ratio, before denoising changes it."""

    def __call__(self, data: Sample) -> Sample:
        head, mask = data["image"].data, data["mask"]
        return data | {"snr": min(quantiles(head[mask], 0.75)[0] / (correction.noise_level(head, mask) + 1e-9), 999)}


@dataclass(frozen=True)
class CheckQualityd(Transform):
    """Measure the aligned brain, and refuse it or list the doubts."""

    def __call__(self, data: Sample) -> Sample:
        figures = quality.measure(data["image"], data["field"], data["transform"], data["snr"])
        return data | {"quality": figures, "warnings": data["warnings"] + quality.judge(figures)}


STEPS = (MaskBraind, MeasureNoised, CorrectBiasd, Denoised, AlignToTemplated, ScaleToWhiteMatterd, CheckQualityd)


def default_steps() -> list[Blueprint]:
    return [Blueprint.of(step, asdict(step())) for step in STEPS]


def is_own(step: Blueprint) -> bool:
    return step.target.startswith(f"{__name__}.")


def apply_step(step: Blueprint, data: Sample) -> Sample:
    """Any other dictionary transform gets ``image`` and ``mask`` as MONAI's own: channel first, with their affine."""
    if is_own(step):
        return step.build()(data)
    volume = data["image"]
    tensors = {"image": volume.data.clone()} | ({"mask": data["mask"].float()} if "mask" in data else {})
    given = {name: MetaTensor(values[None], torch.from_numpy(volume.affine)) for name, values in tensors.items()}
    try:
        found = step.build()(given)
    except (KeyError, TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{step.name} in t1_steps failed: {one_line(error)}") from error
    image = MetaTensor(found["image"])
    if image.dim() != 4 or len(image) != 1:
        raise InputError(f"{step.name} in t1_steps must give one volume, but gave the shape {list(image.shape)}.")
    changed = {"image": Volume(image.as_tensor()[0].float(), image.affine.numpy())}
    if "mask" in found:
        mask = Volume(found["mask"].as_tensor()[0], found["mask"].affine.numpy())
        return data | changed | {"mask": mask.on(changed["image"].grid, "nearest").data > 0.5}
    return data | changed
