"""A scan's volumes and its segmentation, computed once."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from nibabel.affines import apply_affine

from adstage.anatomy import plausibility, segmenter
from adstage.anatomy.coverage import shows_whole_brain, whole_structures
from adstage.anatomy.hemispheres import STRUCTURES, TISSUES
from adstage.anatomy.plausibility import spoken
from adstage.cohort.scans import Scan
from adstage.errors import ScanError, one_line, one_scan, some
from adstage.preprocess import gate, quality
from adstage.preprocess.cache import Cache, Computed, Entry, stamp
from adstage.preprocess.geometry import Grid, Volume, bounding_box
from adstage.preprocess.t1 import Aligned, aligned_t1
from adstage.preprocess.transforms import default_steps

NAMES = (*segmenter.NUMBERS, *TISSUES)
DEEP_BRAIN = Grid.around((0.5, -24.5, 2.5), (1, 1, 1), (100, 136, 96))  # holds both hemispheres' structures
ALREADY_ALIGNED_MM = 6  # a head in its own space is never this near the template in place, pose and size at once
TEMPLATE_SPACE = "it is in template space, so its volumes are those of the aligned image and not of the head"


@dataclass(frozen=True)
class Measurement:
    """A scan's volumes in mm³, by the names in NAMES, or the ``status`` that says why it has none."""

    scan: Scan
    status: str = "ok"
    entry: Entry | None = None

    @property
    def facts(self) -> dict[str, Any]:
        """Those of the aligned scan, and ``space``: whether its millimetres are the head's (native) or not (mni)."""
        return self.entry.facts if self.entry else {}

    @property
    def volumes(self) -> dict[str, float]:
        """Of what is wholly in view, in the scan's own millimetres."""
        return self.facts.get("volumes", {})

    @property
    def parts(self) -> dict[str, float]:
        """Of what is only partly in view."""
        return self.facts.get("parts", {})

    @property
    def in_template(self) -> dict[str, float]:
        """Of all that is in view, in template space, where heads are of one size."""
        return self.facts.get("in_template", {})

    @property
    def warnings(self) -> list[str]:
        return self.facts.get("warnings", [])

    def labels(self) -> Volume:
        """The segmentation on the scan's own grid."""
        return self._on("labels", Grid(np.array(self.facts["affine"]), tuple(self.facts["shape"])))

    def template_labels(self) -> Volume:
        return self._on("template_labels", DEEP_BRAIN)

    def _on(self, name: str, grid: Grid) -> Volume:
        """The cache holds only the box that has labels."""
        assert self.entry is not None
        whole = torch.zeros(grid.shape, dtype=torch.uint8)
        whole[tuple(slice(*span) for span in self.facts["boxes"][name])] = torch.tensor(self.entry[name])
        return Volume(whole, grid.affine)


def _is_aligned(transform: np.ndarray) -> bool:
    corners = DEEP_BRAIN.corners
    return bool(np.linalg.norm(apply_affine(transform, corners) - corners, axis=1).max() < ALREADY_ALIGNED_MM)


def _template_volumes(found: dict[str, dict[str, segmenter.Hemisphere]]) -> dict[str, float]:
    sizes = dict.fromkeys(NAMES, 0.0)
    for side, hemisphere in found["structures"].items():
        sizes |= {f"{name}_{side}": size for name, size in zip(STRUCTURES, hemisphere.volumes, strict=True)}
    for hemisphere in found["tissues"].values():
        sizes |= {name: sizes[name] + size for name, size in zip(TISSUES, hemisphere.volumes, strict=True)}
    return sizes


def _measured(aligned: Aligned, within: Grid | None, device: torch.device | str) -> Computed:
    field, transform = aligned.field, np.array(aligned.facts["transform"])
    voxel_mm = float(np.linalg.norm(np.array(aligned.facts["affine"])[:3, :3], axis=0).max())
    quality.check_assessable({"voxel_mm": voxel_mm})
    gate.check_slices(aligned.facts["blank_slices"], field, within)
    evidence, fields = gate.verified(aligned.brain, field), [field] if within is None else [field, within]
    found = segmenter.segment(aligned.brain, fields, device)
    structures, in_template = found["structures"], _template_volumes(found)

    whole = whole_structures(structures, fields, evidence.gaps)
    whole += TISSUES if shows_whole_brain(fields) and not len(evidence.gaps) else ()
    own = {name: size * abs(np.linalg.det(transform)) for name, size in in_template.items()}
    volumes = {name: own[name] for name in NAMES if name in whole}
    figures = {k: v for side, half in structures.items() for k, v in plausibility.figures_of(half, side).items()}
    doubts = plausibility.doubts(figures, volumes, in_template)
    warnings = aligned.facts["warnings"] + gate.gap_warnings(evidence) + doubts
    if partial := [spoken(name) for name in NAMES if name not in whole]:
        warnings.append(
            f"{'not intact' if len(evidence.gaps) else 'not wholly in view'}, so without a volume: {some(partial, 4)}"
        )
    space = "mni" if _is_aligned(transform) else "native"

    arrays, boxes = {}, {}
    for name, grid in {"labels": field, "template_labels": DEEP_BRAIN}.items():
        labels = segmenter.label_map(structures, grid)
        box = bounding_box(labels > 0) if labels.any() else (slice(0, 1),) * 3
        arrays[name], boxes[name] = labels[box].numpy(), [[span.start, span.stop] for span in box]
    return arrays, aligned.facts | {
        "quality": aligned.facts["quality"] | evidence.figures | {"voxel_mm": voxel_mm},
        "warnings": warnings + ([TEMPLATE_SPACE] if space == "mni" else []),
        "doubts": doubts,
        "space": space,
        "boxes": boxes,
        "volumes": volumes,
        "parts": {name: size for name, size in own.items() if name not in whole},
        "in_template": in_template,
        "plausibility": figures,
    }


@dataclass(frozen=True)
class MeasureScan:
    """From a scan to its Measurement, through the cache. It aligns a head as the segmenter's training heads were."""

    cache: Cache
    device: torch.device | str = "cpu"

    def aligned(self, scan: Scan) -> Aligned:
        return aligned_t1(scan.images[0], space=scan.space, steps=default_steps(), cache=self.cache, device=self.device)

    def _entry(self, scan: Scan, within: Grid | None) -> Entry:
        if scan.is_picture or not scan.images:
            raise ScanError("only a T1w volume can be measured")
        if not scan.images[0].exists():
            raise ScanError("the file does not exist")
        region = within and (within.affine.tolist(), within.shape)
        key = ("volumes", stamp(scan.images), scan.space, region, segmenter.version())
        return self.cache.get(key, lambda: _measured(self.aligned(scan), within, self.device))

    def __call__(self, scan: Scan, within: Grid | None = None) -> Measurement:
        """``within`` is a region of template space outside which the scan counts as not in view."""
        try:
            with one_scan():
                return Measurement(scan, entry=self._entry(scan, within))
        except ScanError as error:
            return Measurement(scan, one_line(error))
