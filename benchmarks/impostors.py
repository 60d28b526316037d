"""Simulated volumes, made from a real brain in template space, that the gate must refuse or must let pass."""

from collections.abc import Iterator

import numpy as np
from nibabel.affines import apply_affine, from_matvec
from scipy import ndimage
from scipy.spatial.transform import Rotation

from adstage.preprocess.correction import tissue_levels
from adstage.preprocess.geometry import Volume

Made = Iterator[tuple[str, np.ndarray]]


def _tissues(brain: Volume) -> np.ndarray:
    """The brain with fluid at 0, grey matter at 1 and white matter at 2."""
    return np.interp(brain.data.numpy(), tissue_levels(brain.data[brain.data > 0]).numpy(), [0, 1, 2])


def with_contrast(brain: Volume, fluid: float, grey: float, white: float) -> np.ndarray:
    return np.interp(_tissues(brain), [0, 1, 2], [fluid, grey, white]) * (brain.data.numpy() > 0)


def ball(brain: Volume, centre: tuple[float, float, float], radius: float) -> np.ndarray:
    points = apply_affine(brain.affine, np.moveaxis(np.indices(brain.grid.shape), 0, -1))
    return (np.linalg.norm(points - centre, axis=-1) < radius) & (brain.data.numpy() > 0)


def _blurred(brain: Volume, values: np.ndarray, fwhm_mm: float) -> np.ndarray:
    return ndimage.gaussian_filter(values.astype(float), fwhm_mm / 2.355 / brain.grid.spacing)


def _field(brain: Volume, fwhm_mm: float) -> np.ndarray:
    """Smooth noise with a standard deviation of 1."""
    noise = _blurred(brain, np.random.default_rng(0).normal(size=brain.grid.shape), fwhm_mm)
    return noise / noise.std()


def other_contrasts(brain: Volume) -> Made:
    values, tissues = brain.data.numpy(), _tissues(brain)
    inside = values > 0
    yield "mask", inside
    yield "noise", np.random.default_rng(0).random(values.shape) + 0.01
    yield "inverted", (1.01 * values.max() - values) * inside
    yield "segmentation", ndimage.shift((tissues.round() + 1) * inside, 0.3, order=1)
    yield "fluid map", with_contrast(brain, 1, 0, 0)
    yield "grey-matter map", with_contrast(brain, 0, 1, 0)
    yield "smoothed grey-matter map", _blurred(brain, with_contrast(brain, 0, 1, 0), 8)
    yield "white-matter map", with_contrast(brain, 0, 0, 1)
    yield "smoothed white-matter map", _blurred(brain, with_contrast(brain, 0, 0, 1), 4)
    yield "T2w", with_contrast(brain, 1, 0.55, 0.35)
    yield "FLAIR", with_contrast(brain, 0.1, 0.8, 0.6)
    yield "proton density", with_contrast(brain, 0.9, 0.85, 0.7)
    yield "CT", with_contrast(brain, 8, 38, 30) + 2 * _field(brain, 2) * inside
    yield "fractional anisotropy", with_contrast(brain, 0.08, 0.12, 0.5) * (1 + 0.2 * _field(brain, 8))
    yield "FDG PET", _blurred(brain, with_contrast(brain, 0, 4, 1), 6)
    yield "amyloid PET", _blurred(brain, with_contrast(brain, 0.2, 1.1, 2), 7) * (1 + 0.05 * _field(brain, 5))
    yield "noisy amyloid PET", _blurred(brain, with_contrast(brain, 0.2, 1.1, 2), 7) + 0.15 * _field(brain, 3)
    yield "edges", ndimage.gaussian_gradient_magnitude(values, 1)
    yield "depth", ndimage.distance_transform_edt(inside)
    yield "Jacobian", np.exp(0.2 * _field(brain, 10)) * inside


def misplaced(brain: Volume) -> Made:
    values = brain.data.numpy()
    yield "upside down", values[:, :, ::-1]
    yield "12 mm too high", ndimage.shift(values, [0, 0, 12 / brain.grid.spacing[2]], order=1)
    yield "10 mm to the side", ndimage.shift(values, [10 / brain.grid.spacing[0], 0, 0], order=1)
    yield "rolled by 20 degrees", ndimage.rotate(values, 20, (0, 2), reshape=False, order=1)
    nod = from_matvec(Rotation.from_euler("x", 16, degrees=True).as_matrix())
    yield "pitched by 16 degrees", brain.moved(nod).on(brain.grid).data.numpy()
    yield "shuffled", np.concatenate(np.array_split(values, 6, axis=2)[::-1], axis=2)


def damaged(brain: Volume) -> Made:
    values, left, right = brain.data.numpy(), ball(brain, (-30, -22, -16), 17), ball(brain, (30, -22, -16), 17)
    white = np.quantile(values[values > 0], 0.9)
    yield "one hemisphere", values * (np.arange(len(values)) < len(values) // 2)[:, None, None]
    yield "left hippocampus removed", np.where(left, 0.2 * white, values)
    yield "both hippocampi blanked", values * ~(left | right)
    level = round(apply_affine(np.linalg.inv(brain.affine), (0, -24, -16))[2])
    yield "8 mm of slices lost", values * (np.abs(np.arange(values.shape[2]) - level) * brain.grid.spacing[2] > 4)
    yield "bright mass", np.where(right, 1.6 * white, values)
    yield "patch of noise", np.where(ball(brain, (30, -22, -16), 22), white * (0.6 + 0.2 * _field(brain, 1)), values)


def impostors(brain: Volume) -> Made:
    for make in (other_contrasts, misplaced, damaged):
        yield from make(brain)


def variations(brain: Volume) -> Made:
    """Still T1w, and still this brain."""
    values, tissues = brain.data.numpy(), _tissues(brain)
    inside, white = values > 0, np.quantile(values[values > 0], 0.9)
    yield "mirrored", values[::-1]
    yield "standardised", (values - values[inside].mean()) / values[inside].std() * inside
    yield "offset", values - 3 * white
    yield "little contrast", values**0.6
    yield "much contrast", values**1.6
    yield "32 grey levels", (24 * values / white).round()
    yield "noisy", np.abs(values + white / 8 * _field(brain, 0.5))
    yield "shaded", values * np.exp(0.35 * np.linspace(-1, 1, len(values)))[:, None, None]
    yield "ghosted", values + 0.1 * np.roll(values, len(values) // 4, 0)
    yield "fluid masked out", values * (tissues > 0.5)
    yield "FreeSurfer's flat white matter", with_contrast(brain, 30, 75, 110).round()
    fluid = ndimage.distance_transform_edt(~(ball(brain, (0, -20, 10), 42) & (tissues < 0.3)), brain.grid.spacing)
    yield "ventricles 3 mm wider all round", np.where(inside & (fluid <= 3), np.minimum(values, 0.25 * white), values)
