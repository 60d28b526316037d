"""Slices to scroll through, as tall pictures of which a page shows one part at a time.

nilearn's viewer takes one overlay, and over a second for each; this one is drawn with Pillow.
"""

import io
from dataclasses import dataclass

import numpy as np
from nibabel.affines import apply_affine
from PIL import Image

from adstage.anatomy.segmenter import NUMBERS
from adstage.preprocess.geometry import Grid, Volume, quantiles
from adstage.preprocess.template import HIPPOCAMPUS
from adstage.report.brains import COLOURS, SIDES
from adstage.report.page import Picture

SHOWN = Grid.around((0.5, -16.5, 5.5), (1, 1, 1), (148, 184, 156))
PLANES = {"Coronal": (1, 2), "Axial": (2, 4), "Sagittal": (0, 4)}  # the axis, and the millimetres between slices
THIN_MM = 40
FOR, AGAINST = ((255, 60, 0), (255, 235, 80)), ((0, 90, 255), (130, 240, 255))  # each from weak to strong
UNREAD, NEUTRAL = 0, 128  # in the map's palette


@dataclass(frozen=True)
class Stack:
    """One plane's slices, each below the last. ``layers`` are the scan and what lies over it."""

    name: str
    width: int
    height: int
    places: list[str]
    start: int
    sides: tuple[str, str]
    layers: dict[str, Picture]


def map_colours(strengths: np.ndarray) -> np.ndarray:
    """RGBA for values from -1 to 1. Weak ones fade out."""
    size = np.abs(strengths)[:, None]
    weak, strong = np.where(strengths[:, None, None] > 0, FOR, AGAINST).swapaxes(0, 1)
    return np.c_[weak + size * (strong - weak), 210 * ((size - 0.08) / 0.4).clip(0, 1)].astype(np.uint8)


def _palettes() -> dict[str, np.ndarray]:
    labels, evidence = np.zeros((256, 4), np.uint8), map_colours((np.arange(256) - NEUTRAL) / (NEUTRAL - 1))
    for name, number in NUMBERS.items():
        labels[number] = (*COLOURS[name.rpartition("_")[0]], 120)
    evidence[UNREAD] = (0, 0, 0, 130)
    return {"labels": labels, "map": evidence}


def _grid(field: Grid) -> Grid:
    """The template's, or for a slab, which may be tilted, its own at 1 mm."""
    own = field.canonical()
    if (own.spacing * own.shape).min() >= THIN_MM:
        return SHOWN.cropped(SHOWN.box_around(own.corners))
    fine = Grid(
        own.affine @ np.diag([*(1 / own.spacing), 1]),
        tuple(np.floor((np.array(own.shape) - 1) * own.spacing + 1).astype(int)),
    )
    return fine.cropped(fine.box_around(SHOWN.corners))


def _picture(slices: np.ndarray, palette: np.ndarray | None) -> Picture:
    image, stream = Image.fromarray(slices.reshape(-1, slices.shape[-1])), io.BytesIO()
    if palette is None:
        image.save(stream, "jpeg", quality=82)
        return Picture(stream.getvalue(), "jpeg")
    image.putpalette(palette.tobytes(), "RGBA")
    image.save(stream, "png", compress_level=2)
    return Picture(stream.getvalue(), "png")


def stacks(brain: Volume, field: Grid, labels: Volume | None, evidence: Volume | None) -> list[Stack]:
    """Each plane that the scan fills, opened at the hippocampus.

    Args:
        evidence: from -1 to 1. Where it is NaN or does not reach, the model read nothing, and the scan is dimmed.
    """
    grid, palettes = _grid(field), _palettes()
    layers = {"scan": brain.on(grid).data.mul_(245 / (quantiles(brain.data, 0.995)[0] or 1)).clamp_(0, 255)}
    if labels is not None:
        layers["labels"] = labels.on(grid, "nearest").data
    if evidence is not None:
        read = evidence.holding((evidence.data * (NEUTRAL - 1) + NEUTRAL).nan_to_num(UNREAD))
        layers["map"] = read.on(grid, "nearest").data.round_()
    voxels = {name: values.byte().numpy() for name, values in layers.items()}
    opening = apply_affine(np.linalg.inv(grid.affine), np.add(HIPPOCAMPUS, (0, -3, 0)))
    found = []
    for name, (axis, step) in PLANES.items():
        width, height = (side for other, side in enumerate(grid.shape) if other != axis)
        if min(width, height) < THIN_MM:
            continue
        chosen = np.arange(0, grid.shape[axis], step if grid.shape[axis] >= THIN_MM else 1)
        centres = np.tile((np.array(grid.shape) - 1) / 2, (len(chosen), 1))
        centres[:, axis] = chosen
        places = [f"{'xyz'[axis]} = {round(at)}" for at in apply_affine(grid.affine, centres)[:, axis]]
        cuts = {kind: np.moveaxis(own, axis, 0)[chosen].swapaxes(1, 2)[:, ::-1, ::-1] for kind, own in voxels.items()}
        pictures = {kind: _picture(slices, palettes.get(kind)) for kind, slices in cuts.items()}
        start = int(np.abs(chosen - opening[axis]).argmin())
        found.append(Stack(name, width, height, places, start, SIDES[axis], pictures))
    return found
