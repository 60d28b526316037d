"""Learning what a model knows from its training scans, and holding any scan against that."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from adstage.anatomy import segmenter
from adstage.anatomy.reference import Reference
from adstage.data.prepared import Prepared
from adstage.errors import ScanError, one_line, some
from adstage.features.views import T1W
from adstage.model.known import Known, range_of, sex_coding, usual_sex_coding
from adstage.model.likeness import Likeness
from adstage.model.recipe import Recipe
from adstage.preprocess.quality import TOO_THICK_MM


def learn(items: Sequence[Prepared], recipe: Recipe, earlier: Known | None = None) -> Known:
    """What these scans make known. ``earlier`` is what a model that is being fine-tuned knew."""
    scans = [item.scan for item in items]
    coding = (earlier and earlier.sex_coding) or usual_sex_coding(scans)
    columns: dict[str, list[float]] = {name: [] for name in ("age", *recipe.scores)}
    for scan in scans:
        for name in columns.keys() & scan.numbers.keys():
            if name != "sex" or sex_coding(scan) == coding:
                columns[name].append(scan.numbers[name])
    ranges = {name: range_of(name, values) for name, values in columns.items() if values}
    for name in recipe.graph_names + recipe.volume_names + recipe.structure_names:
        index = recipe.numeric_names.index(name)
        if values := [item.numeric[index] for item in items if math.isfinite(item.numeric[index])]:
            ranges[name] = [min(values), max(values)]
    known = Known(ranges, coding if "sex" in recipe.scores else "")
    if recipe.volume_names or recipe.structures:
        known = replace(known, segmenter=segmenter.version())
    if recipe.age_curve:
        ages = [scan.numbers["age"] for scan in scans if scan.label != recipe.classes[0] and "age" in scan.numbers]
        known = replace(known, youngest_patient=min(ages, default=0.0))
    if recipe.own_reference:
        controls = [item.measured for item in items if item.measured and item.scan.label == recipe.classes[0]]
        known = replace(
            known, reference=Reference.fit(controls, f"the training people of the class {recipe.classes[0]}")
        )
    imaged = [item for item in items if item.image]
    if imaged and recipe.kind != "pictures":
        known = replace(known, voxel_mm=max(TOO_THICK_MM, float(np.median([item.voxel_mm for item in imaged]))))
    if imaged and (recipe.kind == "pictures" or recipe.image_kind != T1W):
        sketches = np.concatenate([item.image["sketch"] for item in items if item.image])
        known = replace(known, likeness=Likeness.of(sketches, len({item.scan.subject for item in imaged})))
    return known if earlier is None else known.widened(earlier)


def _check_image(item: Prepared, known: Known) -> None:
    if item.image is None:
        return
    if 0 < known.voxel_mm < item.voxel_mm:
        raise ScanError(f"its slices are {item.voxel_mm:.1f} mm thick; at most {known.voxel_mm:g} mm can be assessed")
    if known.likeness is not None:
        distances = known.likeness.distances(item.image["sketch"])
        if unlike := [path.name for path, far in zip(item.scan.images, distances, strict=True) if not far <= 1]:
            subject = some(unlike, 3) if len(distances) > 1 else "it"
            raise ScanError(f"{subject} does not look like the images that the model was trained on")


def with_usable_numbers(item: Prepared, recipe: Recipe) -> Prepared:
    scan, known = item.scan, recipe.known
    dropped = {name: why for name in recipe.scores if name in scan.numbers and (why := known.unusable(name, scan))}
    numbers = {name: value for name, value in scan.numbers.items() if name not in dropped}
    values = dict(zip(recipe.numeric_names, item.numeric, strict=True))
    warnings = [*known.doubts(numbers, recipe.scores), *item.warnings, *dropped.values()]
    volumes = recipe.volume_names + recipe.structure_names
    for kind, names in {"graph measures": recipe.graph_names, "volumes": volumes}.items():
        if unusual := [name for name in names if known.outside(name, values[name])]:
            warnings.append(f"{kind} outside the training range: {some(unusual, 3)}")
    if known.segmenter and known.segmenter != segmenter.version():
        warnings.append("the model learned from another segmenter's volumes")
    numeric = [math.nan if name in dropped else value for name, value in values.items()]
    if item.image is None and all(map(math.isnan, numeric)):
        raise ScanError("; ".join(warnings))
    missing = [*item.missing, *dropped]
    return replace(item, scan=replace(scan, numbers=numbers), warnings=warnings, missing=missing, numeric=numeric)


def vetted(item: Prepared, recipe: Recipe) -> Prepared:
    """The scan refused if its image is unlike the model's, or else with a warning for each unusual number."""
    try:
        _check_image(item, recipe.known)
        return with_usable_numbers(item, recipe)
    except ScanError as error:
        return Prepared(item.scan, one_line(error))
