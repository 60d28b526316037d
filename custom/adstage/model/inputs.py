"""From scans to what a recipe feeds its network, through the cache."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from monai.transforms.transform import Transform

from adstage.anatomy import segmenter
from adstage.anatomy.volumes import MeasureScan
from adstage.cohort.demographics import sex_of
from adstage.cohort.scans import Scan
from adstage.data.prepared import Prepared
from adstage.errors import ScanError, one_line, one_scan
from adstage.features.connectivity import connectivity
from adstage.features.views import T1W, admitted, picture_views, volume_views
from adstage.features.volumes import volume_features
from adstage.files import PathLike
from adstage.machine import parallel_map
from adstage.model.forms import unread_of_person
from adstage.model.recipe import Recipe
from adstage.model.vetting import vetted
from adstage.preprocess.atlas import find_atlas
from adstage.preprocess.background import with_dark_background
from adstage.preprocess.bold import BoldSettings
from adstage.preprocess.cache import Cache, Computed, Entry, content_hash, stamp
from adstage.preprocess.t1 import Aligned, aligned_image, aligned_t1, field_of


class PrepareScan(Transform):
    """From a scan to its cached views and numbers. A failed T1w stops the scan; other inputs can be missing.

    Args:
        atlas: the AAL image, or the word ``download``.
        scheduler: a Dask address or ``local``, over which ``each`` spreads its scans.
        for_baselines: measure the recipe's volumes even where they are not inputs.
    """

    def __init__(
        self,
        recipe: Recipe,
        *,
        cache_dir: PathLike | None = None,
        atlas: PathLike | None = None,
        device: torch.device | str = "cpu",
        scheduler: str | None = None,
        for_baselines: bool = False,
    ) -> None:
        self.recipe, self.device, self.scheduler = recipe, device, scheduler
        self.cache, self.atlas = Cache(cache_dir), find_atlas(atlas)
        self.measure = MeasureScan(self.cache, device)
        self.measures = bool(recipe.volumes) and (for_baselines or recipe.own_reference or "volumes" in recipe.inputs)

    def aligned(self, scan: Scan) -> Aligned:
        if self.recipe.image_kind != T1W:
            return aligned_image(scan.images[0], space=scan.space)
        steps = self.recipe.t1_steps
        return aligned_t1(scan.images[0], space=scan.space, steps=steps, cache=self.cache, device=self.device)

    def _image(self, scan: Scan) -> Entry:
        recipe = self.recipe
        if scan.is_picture != (recipe.kind == "pictures"):
            raise ScanError(
                f"the model reads {'volumes, not pictures' if scan.is_picture else 'pictures, not volumes'}"
            )
        if not all(path.exists() for path in scan.images):
            raise ScanError("the file does not exist")
        t1, texture = "t1" in recipe.inputs, recipe.texture if "texture" in recipe.inputs else None

        def compute() -> Computed:
            facts: dict[str, Any] = {"warnings": []}
            if scan.is_picture:
                arrays = picture_views(scan.images, recipe.layout)
            else:
                aligned = admitted(self.aligned(scan), recipe.layout, recipe.image_kind)
                if (finished := aligned.finished(recipe.t1_steps)) is not aligned:
                    aligned = replace(finished, brain=with_dark_background(finished.brain))
                arrays = volume_views(aligned, recipe.layout, t1=t1, texture=texture, structures=recipe.structures)
                facts = aligned.facts
            if not np.isfinite(arrays["sketch"]).all():
                raise ScanError("its intensities could not be normalised")
            return arrays, facts | {"views": len(arrays["views"]), "content": content_hash(scan.images)}

        key = (stamp(scan.images), scan.space, recipe.image_kind, recipe.t1_steps, vars(recipe.layout), t1, texture)
        measured = recipe.structures and (recipe.structures, segmenter.version())
        return self.cache.get(("views", key, measured), compute)

    def _measure(self, item: Prepared) -> None:
        """A volume that failed is not imputed: the mean would hide the very atrophy that made it fail."""
        region = self.recipe.measured_region
        if (
            region
            and item.image
            and np.allclose(field_of(item.image.facts).canonical().corners, region.corners, atol=0.01)
        ):
            region = None  # the scan is that slab, and its report needs the same measurement
        item.measured = self.measure(item.scan, region)
        item.volumes = volume_features(item.measured, self.recipe.volumes)
        if "volumes" in self.recipe.inputs and item.image is not None:
            if item.measured.status != "ok":
                raise ScanError(item.measured.status)
            item.warnings += item.measured.facts["doubts"]

    def _fill(self, item: Prepared) -> None:
        scan, recipe = item.scan, self.recipe
        if recipe.layout.shape and scan.images:
            item.image = self._image(scan)
            item.warnings += item.image.facts["warnings"]
        elif recipe.is_stacked:
            raise ScanError("no T1w")
        elif recipe.layout.shape:
            item.missing.append("a T1w")
            item.warnings.append("no T1w")
        if self.measures:
            self._measure(item)
        if "fc" in recipe.inputs:
            settings = BoldSettings(**recipe.bold)
            try:
                with one_scan():
                    item.functional = connectivity(
                        scan, settings=settings, steps=recipe.t1_steps, atlas=self.atlas, cache=self.cache
                    )
                item.warnings += item.functional.facts["warnings"]
            except ScanError as error:
                item.missing.append("functional data")
                item.warnings.append(f"no functional input: {one_line(error)}")
        values = scan.numbers | (item.functional.facts["measures"] if item.functional else {})
        values |= dict(zip(recipe.volume_names, item.volumes, strict=False))
        if recipe.structures and item.image:
            values |= dict(zip(recipe.structure_names, item.image["structures"].tolist(), strict=True))
        if recipe.age_curve:
            values["sex"] = {"F": 0.0, "M": 1.0}.get(sex_of(scan), math.nan)
            item.warnings += unread_of_person(scan)
        item.numeric = [values.get(name, math.nan) for name in recipe.numeric_names]
        for name in recipe.scores:
            if name not in scan.numbers:
                item.missing.append(name)
                item.warnings.append(f"no {name}")

    def __call__(self, data: Scan) -> Prepared:
        item = Prepared(data)
        try:
            with one_scan():
                self._fill(item)
                return vetted(item, self.recipe)
        except ScanError as error:
            return Prepared(data, one_line(error))

    def each(self, scans: Sequence[Scan]) -> list[Prepared]:
        return parallel_map(self, scans, label="Preparing scans", scheduler=self.scheduler)
