"""Random changes that make a few young brains from one scanner stand for old ones from any."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from adstage.anatomy.hemispheres import FLOOR
from adstage.preprocess.geometry import gaussian

SEPTUM_MM = 1.0


def uniform(low: float, high: float) -> float:
    return float(torch.empty(()).uniform_(low, high))


def chance(probability: float) -> bool:
    return uniform(0, 1) < probability


def smooth_noise(shape: torch.Size | tuple[int, ...], knots: int, channels: int = 1) -> Tensor:
    """A random field (channels, X, Y, Z) with unit variance at its knots."""
    return F.interpolate(torch.randn(1, channels, *[knots] * 3), tuple(shape), mode="trilinear", align_corners=True)[0]


@dataclass(frozen=True)
class Atrophy:
    """Fluid spaces grow by a few millimetres, and the tissue beside them is pushed back and thinned.

    Args:
        growth_mm: the most by which the outer fluid, the choroid fissure, the lateral ventricles and the temporal
            horn each grow.
        reach_mm: for each, the distance over which its push fades.
    """

    probability: float = 0.62
    growth_mm: tuple[float, ...] = (1.6, 3.0, 9.0, 4.5)
    reach_mm: tuple[float, ...] = (3.0, 5.0, 12.0, 6.0)

    def draw(self) -> Tensor:
        """How far each space grows in one brain. They tend to grow together."""
        shares = 0.4 * torch.rand(()) + 0.6 * torch.rand(len(self.growth_mm))
        return (torch.tensor(self.growth_mm) * shares**1.5).view(-1, 1, 1, 1)

    @staticmethod
    def widened(image: Tensor, tissues: Tensor) -> tuple[Tensor, Tensor]:
        """The image and its grey and white matter, with all fluid spread into the tissue beside it."""
        fluid = 1 - tissues[:2].sum(0)
        strength = uniform(0, 3) * (1 + 0.4 * smooth_noise(image.shape, 5)[0]).clamp(min=0)
        lost = (strength * fluid.lerp(gaussian(fluid, [uniform(0.5, 1.2)] * 3), 0.6) - 0.1).clamp(0, 1)
        kept = torch.stack([1 - lost, 1 - lost, torch.ones_like(lost)])
        return image.lerp(uniform(0.2, 0.42) * (image / FLOOR).clamp(max=1), lost), tissues * kept

    def displacement(self, distances: Tensor, growth: Tensor) -> Tensor:
        """Where each voxel's tissue came from, in voxels (X, Y, Z, 3): the slope of a sum of fading pushes."""
        reach, beyond = torch.tensor(self.reach_mm).view(-1, 1, 1, 1), distances - growth
        potential = growth * (beyond.clamp(max=0) + reach * (1 - (-beyond.clamp(min=0) / reach).exp()))
        return -torch.stack(torch.gradient(gaussian(potential.sum(0), [1.2] * 3)), dim=-1)

    @staticmethod
    def filled(image: Tensor, targets: Tensor, distances: Tensor, growth: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        """The image and the structures with fluid where the tissue has left. ``x`` is millimetres from the midline."""
        outer, fissure, ventricle, horn = (growth - distances + 0.5).clamp(0, 1) * (2 * growth).clamp(max=1)
        inner = torch.maximum(ventricle * (x.abs() - SEPTUM_MM / 2).clamp(0, 1), horn)
        outer = torch.maximum(outer, fissure) * (1 - targets[2:].sum(0)) * (image > 0)
        cavities = (3 * (smooth_noise(image.shape, 22)[0] - uniform(0.4, 1.8))).clamp(0, 1)  # of the hippocampal sulcus
        outer = torch.maximum(outer, cavities * targets[0])
        fluid = uniform(0.2, 0.45) + 0.02 * smooth_noise(image.shape, 20)[0]
        plexus = (smooth_noise(image.shape, 12)[0] - uniform(0.9, 2)).clamp(0, 0.35)
        # The manual labels count a ventricle's half-filled rim as ventricle, so the fluid ends just inside the label.
        image = image.lerp(fluid, outer).lerp(fluid + plexus, gaussian(inner, [0.5] * 3) ** 1.5)
        targets = targets * (1 - outer) * (1 - inner)
        is_horn = distances[3] < distances[2]
        targets[2] += inner * is_horn
        targets[3] += inner * (~is_horn & (x > 0))
        return image, targets


@dataclass(frozen=True)
class Scanner:
    """Another contrast, shading, resolution and noise, and other things around the brain.

    Args:
        gamma: the range of the logarithm of an exponent.
        shading: the deviation of a smooth gain, as a logarithm.
        voxel_mm: the coarsest isotropic voxel. ``slice_mm`` is the thickest slice.
        surroundings: the share of images in which what a mask took away is filled.
        noise: the largest deviation, where white matter is 1.
    """

    gamma: tuple[float, float] = (-0.35, 0.35)
    shading: float = 0.08
    voxel_mm: float = 2.8
    slice_mm: float = 4.0
    surroundings: float = 0.4
    noise: float = 0.07

    def _voxel(self) -> Tensor:
        sides = torch.ones(3)
        if chance(0.35):
            return sides * uniform(1, self.voxel_mm)
        if chance(0.2):
            sides[int(torch.randint(3, ()))] = uniform(1, self.slice_mm)
        return sides

    def __call__(self, image: Tensor, spacing: float) -> Tensor:
        shape, brain = image.shape, (image / FLOOR).clamp(max=1)
        floor, exponent = FLOOR + uniform(-0.08, 0.08), math.exp(uniform(*self.gamma))
        image = (((image - FLOOR) / (1 - FLOOR)).clamp(min=1e-6) ** exponent * (1 - floor) + floor) * brain
        if chance(self.surroundings):  # dura, vessels and bone, which a looser mask leaves
            rest = (smooth_noise(shape, 14)[0] * uniform(0, 0.4) + uniform(0.1, 0.5)).clamp(min=FLOOR)
            image = image + rest * (1 - brain)
        image = image.clamp(min=0) * (smooth_noise(shape, 3)[0] * uniform(0, self.shading) + uniform(-0.05, 0.05)).exp()
        if (steps := (self._voxel() / spacing).clamp(min=1)).max() > 1:
            blurred = gaussian(image, (steps * uniform(0.3, 0.45) * (steps > 1)).tolist())
            coarse = (torch.tensor(shape) / steps).round().long().tolist()
            image = F.interpolate(blurred[None, None], coarse, mode="trilinear")[0, 0]
        elif chance(0.5):
            image = image + uniform(0, 1.2) * (image - gaussian(image, [0.9] * 3))
        noise = gaussian(torch.randn_like(image), [uniform(0, 0.7)] * 3) * self.noise * uniform(0, 1) ** 2
        image = image + noise * (image > 0)
        return F.interpolate(image[None, None], shape, mode="trilinear")[0, 0].clamp(min=0)
