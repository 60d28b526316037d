"""Brains as files and pictures. Those are drawn with Pillow, since a batch needs thousands."""

import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
from matplotlib import colormaps
from PIL import Image, ImageDraw, ImageFont
from scipy.ndimage import binary_erosion, gaussian_filter

from adstage.anatomy.segmenter import NUMBERS
from adstage.files import replacing
from adstage.preprocess.geometry import Grid, Volume, quantiles
from adstage.preprocess.template import HIPPOCAMPUS, template
from adstage.report.page import Picture

CENTRE, EXTENT = (0.0, -17.0, 6.0), (170.0, 200.0, 170.0)
SIDES = (("A", "P"), ("R", "L"), ("R", "L"))  # at the left and right of a picture: the radiological convention
CLOSE_UP_Y = (-5, -15, -27)
COLOURS = {
    "hippocampus": (255, 214, 0),
    "amygdala": (0, 220, 160),
    "temporal_horn": (255, 90, 220),
    "lateral_ventricle": (150, 110, 255),
}


def write_nifti(path: Path, voxels: np.ndarray, affine: np.ndarray, *, space: str = "aligned") -> None:
    image = nib.Nifti1Image(voxels, affine)
    image.set_sform(affine, space)
    image.header.set_xyzt_units("mm")
    with replacing(path) as partial:
        image.to_filename(partial)


def overlaid(grey: np.ndarray, heat: np.ndarray | None = None) -> Image.Image:
    """A slice (0 to 1) in grey, with a map (0 to 1) in colours that fade out where it is weak."""
    colours = np.repeat(grey.clip(0, 1)[..., None], 3, axis=2)
    if heat is not None:
        opacity = 0.7 * ((heat - 0.1) / 0.5).clip(0, 1)[..., None]
        colours = colours * (1 - opacity) + colormaps["inferno"](0.35 + 0.6 * heat.clip(0, 1))[..., :3] * opacity
    return Image.fromarray((255 * colours).astype(np.uint8))


def tiled(images: Sequence[Image.Image], columns: int) -> Image.Image:
    width, height = max(image.width for image in images), max(image.height for image in images)
    sheet = Image.new("RGB", (width * min(columns, len(images)), height * -(-len(images) // columns)))
    for index, image in enumerate(images):
        sheet.paste(image, (width * (index % columns) + (width - image.width) // 2, height * (index // columns)))
    return sheet


def as_picture(image: Image.Image, caption: str) -> Picture:
    image.save(stream := io.BytesIO(), "jpeg", quality=88)
    return Picture(stream.getvalue(), "jpeg", caption)


def plane(
    brain: Volume,
    axis: int,
    point: Sequence[float],
    *,
    heat: Volume | None = None,
    labels: Volume | None = None,
    outline: bool = False,
    centre: Sequence[float] = CENTRE,
    extent: Sequence[float] = EXTENT,
    pixel: float = 0.6,
) -> Image.Image:
    """One plane of template space with its sides marked, and with a map, or the outlines of labels or the template."""
    middle, shape, frame = np.subtract(centre, point), [round(side / pixel) for side in extent], np.eye(4)
    middle[axis], shape[axis], frame[:3, 3] = 0, 1, point
    if heat is not None:  # follow the model's grid, which may be a thin and slightly tilted slab
        frame[:3, :3] = heat.affine[:3, :3] / heat.grid.spacing
    grid = Grid.around(middle.tolist(), [pixel] * 3, shape).moved(frame)

    def cut(volume: Volume, mode: str = "bilinear") -> np.ndarray:
        return volume.on(grid, mode).data.squeeze(axis).numpy().T[::-1, ::-1]

    white = quantiles(brain.data, 0.995)[0] or 1.0
    pixels = np.array(overlaid(cut(brain) / white, None if heat is None else cut(heat)))
    if outline:
        inside = cut(template()) > 0.45
        pixels[inside & ~binary_erosion(inside)] = (0, 230, 120)
    if labels is not None:
        numbers = cut(labels, "nearest")
        for name, number in NUMBERS.items():
            if (inside := numbers == number).any():
                inside = gaussian_filter(inside.astype(np.float32), 0.4 / pixel) > 0.5
                pixels[inside & ~binary_erosion(inside)] = COLOURS[name.rpartition("_")[0]]
    image = Image.fromarray(pixels)
    draw, font = ImageDraw.Draw(image), ImageFont.load_default(15)
    draw.text((5, 5), SIDES[axis][0], "white", font, "lt", stroke_width=1, stroke_fill="black")
    draw.text((image.width - 5, 5), SIDES[axis][1], "white", font, "rt", stroke_width=1, stroke_fill="black")
    draw.text((5, image.height - 5), f"{'xyz'[axis]} = {round(point[axis])}", "white", ImageFont.load_default(12), "lb")
    return image


def three_planes(brain: Volume, point: Sequence[float], *, pixel: float = 0.6) -> Image.Image:
    """Sagittal, coronal and axial planes through a point, with the template's outline."""
    return tiled([plane(brain, axis, point, outline=True, pixel=pixel) for axis in range(3)], 3)


def nearest_seen(field: Grid, point: Sequence[float]) -> list[float]:
    """The point, moved into the middle three fifths of a scan's field of view if it lies outside."""
    voxel = np.linalg.solve(field.affine, [*point, 1])
    voxel[:3] = voxel[:3].clip(0.2 * np.array(field.shape), 0.8 * np.array(field.shape))
    return (field.affine @ voxel)[:3].tolist()


def hippocampi(brain: Volume, field: Grid, labels: Volume) -> Image.Image:
    """Enlarged coronal planes through the amygdalae and the hippocampi's heads and bodies, with their outlines."""
    z = HIPPOCAMPUS[2] - 4
    points = [nearest_seen(field, (0, y, z)) for y in CLOSE_UP_Y]
    apart = {round(point[1] / 3): point for point in points}.values()  # a slab has only one of them
    sizes: dict[str, Any] = {"extent": (100, 1, 52), "pixel": 0.25}
    return tiled([plane(brain, 1, at, labels=labels, centre=(0, at[1], z), **sizes) for at in apart], 3)
