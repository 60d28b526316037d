"""The shipped model at every age and on other scanners, and what each part of its recipe adds."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
import pandas as pd
import torch
from nibabel.processing import resample_to_output

import adstage
from adstage.cohort.cohort import find_scans
from adstage.cohort.scans import Scan
from adstage.model.inputs import PrepareScan
from adstage.model.store import for_inference, open_model
from adstage.report.page import with_interval
from adstage.stats.figures import wilson_interval
from adstage.study.shipped import TEACHER, YOUNG_BELOW, shipped_cohort
from tools import Bench, Row

FOLDS = pd.read_csv(Path(__file__).parents[1] / "data_lists" / "oasis1_folds.csv", index_col="subject")
Image = nib.Nifti1Image


def at_2_mm(image: Image) -> Image:
    """A slab by the mean of each block, so that it keeps its extent; a head by linear interpolation."""
    if min(image.shape) > 10:
        return resample_to_output(image, 2, order=1)
    blocks = image.get_fdata().reshape([count for side in image.shape for count in (side // 2, 2)])
    return Image(blocks.mean((1, 3, 5)), image.affine @ nib.affines.from_matvec(2 * np.eye(3), [0.5] * 3))


def with_gamma(exponent: float) -> Callable[[Image], Image]:
    return lambda image: Image(image.get_fdata().clip(0) ** exponent, image.affine)


CHANGES = {"2 mm": at_2_mm, "gamma 0.7": with_gamma(0.7), "gamma 1.4": with_gamma(1.4)}


def changed(scan: Scan, name: str, folder: Path) -> Scan:
    image, path = CHANGES[name](nib.squeeze_image(nib.load(scan.images[0]))), folder / f"{name} {scan.images[0].name}"
    Image(image.get_fdata(dtype=np.float32), image.affine).to_filename(path)
    return replace(scan, images=(path,))


def held_out(scans: Sequence[Scan]) -> pd.DataFrame:
    """``p_impaired`` in each form, from those members of the shipped model that never saw the person."""
    model = open_model()
    recipe, network, rows = model.recipe, for_inference(model, model.build(), "cpu"), []
    for item in PrepareScan(recipe).each(scans):
        members = list(range(model.members))
        if item.scan.subject in FOLDS.index:
            folds = model.members // len(FOLDS.columns)
            members = [folds * repeat + fold for repeat, fold in enumerate(FOLDS.loc[item.scan.subject])]
        row = {}
        for form, views in {"with age": recipe.views([item]), "without": recipe.views_without_age([item])}.items():
            images = network.channels(torch.stack(views.images_of(0)))
            logits = [network.members[member](images, views.numeric.expand(len(images), -1)) for member in members]
            row[form] = torch.stack(logits).mean((0, 1)).softmax(0)[1].item()
        rows.append(row)
    return pd.DataFrame(rows)


def _share(called: pd.Series) -> str:
    low, high = wilson_interval(called.mean(), len(called))
    return f"{called.mean():.0%} ({low:.0%} to {high:.0%})"


def _healthy(data: Path) -> dict[str, list[Scan]]:
    oasis = shipped_cohort(data).query("label == 'control'")
    return {"OASIS": find_scans(oasis).scans, "IXI": find_scans(data / "ixi" / "cohort.csv").scans}


def ages(bench: Bench) -> Iterator[Row]:
    for scanner, scans in _healthy(bench.data).items():
        groups = pd.cut([scan.numbers["age"] for scan in scans], [0, 40, 60, 120], right=False)
        for group, found in held_out(scans).groupby(groups, observed=True):
            cells = {f"Called impaired, {form}": _share(found[form] > 0.5) for form in found}
            medians = {f"Median, {form}": found[form].median() for form in found}
            yield {"Scanner": scanner, "Age": group, "People": len(found), **cells, **medians}


def scanners(bench: Bench) -> Iterator[Row]:
    people = {scan.subject: scan for scan in find_scans(shipped_cohort(bench.data)).scans}
    heads = [replace(people[path.name[:9]], images=(path,), space="native") for path in bench.heads]
    slabs = [scan for scan in people.values() if scan.numbers["age"] >= YOUNG_BELOW][::3]
    for kind, scans in {"Raw heads": heads, "Slabs": slabs}.items():
        before = held_out(scans)
        moved = {name: held_out([changed(s, name, bench.scratch) for s in scans]) - before for name in CHANGES}
        if scans is heads:
            moved["the person's slab"] = held_out([people[scan.subject] for scan in scans]) - before
        for name, moves in moved.items():
            for label, own in moves.abs().groupby([scan.label for scan in scans]):
                cells = {f"Median, largest: {f}": f"{own[f].median():.3f}, {own[f].max():.3f}" for f in own}
                yield {"Scans": kind, "Change": name, "Class": label, "n": len(own), **cells}


def _recipes(everyone: pd.DataFrame) -> dict[str, tuple[pd.DataFrame, dict[str, Any]]]:
    """Each one's people, and how its options differ from the overlay's."""
    older, taught = everyone[everyone["age"] >= YOUNG_BELOW], {"teacher": list(TEACHER)}
    unstacked = {"structures": (), "age_curve": False}
    return {
        "The shipped recipe with MMSE": (everyone, taught | {"scores": "mmse"}),
        "X-FASNet with the linear model": (older, unstacked | {"augment": {}}),
        "+ blur and noise": (older, unstacked),
        "+ young controls": (everyone, unstacked),
        "+ FreeSurfer as a teacher": (everyone, unstacked | taught),
        "The shipped recipe without X-FASNet": (everyone, taught | {"linear": 1, "epochs": 1}),
    }


def parts(bench: Bench) -> Iterator[Row]:
    """Five folds, the shipped model's first. The healthy are scored without their age."""
    everyone = shipped_cohort(bench.data)
    young = {
        "OASIS": everyone.query("age < 40")[["image", "space"]],
        "IXI": pd.read_csv(bench.data / "ixi" / "cohort.csv").query("age < 40")[["image"]],
    }
    young["IXI"]["image"] = [bench.data / "ixi" / path for path in young["IXI"]["image"]]
    for number, (name, (cohort, options)) in enumerate(_recipes(everyone).items()):
        out, common = bench.scratch / str(number), {"explain": 0, "quiet": True}
        metrics, _ = adstage.cross_validate(
            cohort, out=out, folds=5, overlays="shipped", threads=1, **common, **options
        )
        forms = [metrics["baselines"]["without_age"], metrics] if "without_age" in metrics["baselines"] else [metrics]
        row = {"Recipe": name, "AUC": with_interval(forms[0]["auc"])}
        row["With age"] = with_interval(metrics["auc"]) if forms[1:] else ""
        for scanner, scans in young.items():
            if scanner == "OASIS" and cohort is everyone:
                found = pd.read_csv(out / "young_controls.csv").query("age < 40 and form == 'without age'")
            else:
                found = adstage.predict(scans, out, measure=False)
            row[f"Under 40, {scanner}"] = (
                f"{(found['p_impaired'] > 0.5).mean():.0%}, {found['p_impaired'].median():.2f}"
            )
        yield row
