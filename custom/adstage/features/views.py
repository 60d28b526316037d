"""A scan's image channels, cut into the views that a network reads."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from monai.transforms.transform import Transform
from PIL import Image
from scipy.ndimage import gaussian_filter
from torch import Tensor

from adstage import features
from adstage.errors import ScanError
from adstage.features.layout import Layout
from adstage.features.volumes import structure_features
from adstage.preprocess import gate, quality
from adstage.preprocess.correction import bias_field, normalise, tissue_levels
from adstage.preprocess.evidence import examine
from adstage.preprocess.geometry import Volume, quantiles
from adstage.preprocess.reading import read_picture
from adstage.preprocess.t1 import Aligned
from adstage.preprocess.template import brain_depth

T1W = "t1w"
TEXTURES = ("mean", "std", "contrast", "dissimilarity", "homogeneity", "ASM", "energy", "max", "entropy")
BRIGHTEST = 1.2  # of a normalised image, where white matter is 1
LEAST_BLUR_MM = 0.7  # evens out sharpness and noise between scanners and pipelines
SKETCH_VOXELS, SKETCH_SIDE = 12_000, 42


class TextureMaps(Transform):
    """The nine texture maps of a normalised brain, each scaled by a constant to about 0 to 1."""

    def __init__(self, levels: int = 8, radius: int = 2, planar: bool = True) -> None:
        self.options: dict[str, Any] = {"levels": levels, "radius": radius, "planar": planar}
        top = levels - 1
        self.scales = torch.tensor([top, top / 3, top**2 / 12, top / 4, 1, 1, 1, 1, 2 * np.log(levels)]).float()

    def __call__(self, data: Tensor, mask: Tensor | None = None) -> Tensor:
        levels = self.options["levels"]
        grey = (data * (levels / BRIGHTEST)).clamp(0, levels - 1).to(torch.uint8).numpy()
        maps = features.texture_maps(grey, None if mask is None else mask.numpy(), **self.options)
        return torch.from_numpy(maps).div_(self.scales[:, None, None, None])


def admitted(aligned: Aligned, layout: Layout, image_kind: str) -> Aligned:
    """The scan with the gate's figures and warnings. Raises ScanError unless a model of this kind can read it."""
    quality.check_assessable(aligned.facts["quality"])
    quality.check_coverage(layout.region, aligned.field)
    if image_kind == T1W:
        return aligned.admitted(layout.region)
    if not gate.objection(examine(aligned.brain, aligned.field).figures):
        raise ScanError(f"this is a T1w, but the model reads images of the kind {image_kind!r}")
    return aligned


def normalised_brain(aligned: Aligned, layout: Layout) -> tuple[Volume, Tensor]:
    """The scan on the model's grid, and where it has brain. Tissue levels come from deep voxels that any mask keeps."""
    grid, brain = layout.grid, aligned.brain
    blur = max(LEAST_BLUR_MM, grid.spacing.min() / 2.355)
    depth = brain_depth().on(grid).data
    present = (brain.holding(brain.data != 0).on(grid, "nearest").data > 0) & (depth > 0.1)
    values, deep = brain.smoothed(blur).on(grid).data, present & (depth > 0.9)
    if layout.flatten:  # pipelines leave different shading, and one more fit takes them all to the same image
        values = values - min(quantiles(values[deep], 0.002)[0], 0)
        values = values / bias_field(values, deep, degree=layout.flatten, iterations=12)
    return Volume(normalise(values, tissue_levels(values[deep])) * present, grid.affine), present


def volume_views(
    aligned: Aligned, layout: Layout, *, t1: bool, texture: dict[str, Any] | None, structures: Sequence[str] = ()
) -> dict[str, np.ndarray]:
    """``views`` for the network, a coarse ``sketch`` for the leak audit and the voxel baseline, and ``structures``.

    For a model that reads only volumes, there is one view without channels.
    """
    brain, present = normalised_brain(aligned, layout)
    channels = [brain.data[None][: int(t1)]]
    if texture is not None:
        channels.append(TextureMaps(**texture)(brain.data, brain_depth().on(brain.grid).data > 0.1))
    spacing = (np.prod(brain.grid.spacing * brain.grid.shape) / SKETCH_VOXELS) ** (1 / 3)
    sketch = brain.smoothed(spacing / 3).coarser(spacing).data[None]
    views = layout.cut(torch.cat(channels).half()).numpy()
    arrays = {"views": views if views.size else views[:1], "sketch": sketch.half().numpy()}
    if structures:
        measured = structure_features(brain, present, aligned.field)
        arrays["structures"] = np.array([measured[name] for name in structures])
    return arrays


def picture_views(paths: Sequence[Path], layout: Layout) -> dict[str, np.ndarray]:
    """As ``volume_views``. Each picture is scaled by itself, since brightness can jump between one person's slices."""
    views, sketches = [], []
    for path in paths:
        picture = read_picture(path)
        pixels = np.asarray(picture.resize((layout.shape[1], layout.shape[0]), Image.Resampling.BILINEAR))
        low, high = np.percentile(pixels, [1, 98])
        if not high > low:
            raise ScanError("the picture is almost blank")
        views.append(((pixels - low) / (high - low)).clip(0, 2).astype(np.float32))
        sketches.append(np.asarray(Image.fromarray(views[-1]).resize((SKETCH_SIDE,) * 2, Image.Resampling.BILINEAR)))
    stack = np.array(views)[:, None]
    if layout.band:
        stack = np.subtract(*(gaussian_filter(stack, sigma, axes=(2, 3)) for sigma in layout.band))
        stack /= stack.std((2, 3), keepdims=True) + 1e-6
    return {"views": stack.astype(np.float16), "sketch": np.array(sketches, np.float16)}
