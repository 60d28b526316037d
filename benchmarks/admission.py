"""How near real scans and impostors come to the gate's limits, and what the gate costs."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import pandas as pd
import torch

from adstage.cohort.scans import Scan
from adstage.errors import ScanError
from adstage.features.layout import picture_layout
from adstage.features.views import picture_views
from adstage.model.inputs import PrepareScan
from adstage.model.likeness import Likeness
from adstage.model.store import open_model
from adstage.preprocess import evidence, gate, t1
from adstage.preprocess.geometry import Volume
from adstage.preprocess.reading import read_volume
from adstage.workflow.runner import run
from impostors import impostors
from tools import Bench, Row, seconds

LEAST = {
    "inner_fit": gate.MIN_INNER_FIT,
    "fit": gate.MIN_FIT,
    "contrast": gate.MIN_CONTRAST,
    "grey_share": gate.MIN_GREY,
    "sharpness": gate.MIN_SHARPNESS,
    "edges": gate.MIN_EDGES,
    "hippocampal_fit": evidence.MIN_HIPPOCAMPAL_FIT,
}
MOST = {
    "misplacement": gate.MAX_MISPLACEMENT,
    "gap": evidence.MAX_GAP,
    "one_sided_gap": evidence.MAX_ONE_SIDED_GAP,
    "lost_plane": evidence.MAX_LOST_PLANE,
}
RAW = ("oasis1/heads/*", "ixi/t1/*", "ixi/fine/*", "labelled/t1/*", "heads/*_T1w.nii.gz", "heads/*_brain.nii.gz")


def _real_scans(data: Path) -> list[Scan]:
    raw = [*(path for pattern in RAW for path in sorted(data.glob(pattern))), data / "bold" / "sub-02_T1w.nii.gz"]
    slabs = sorted((data / "oasis1" / "slabs").iterdir())
    return [Scan(path.name, path.name, (path,), space="mni" if path in slabs else "native") for path in raw + slabs]


def _beyond(figures: dict[str, float]) -> dict[str, float]:
    """How far each figure lies on the wrong side of its limit."""
    low = {name: limit - figures[name] for name, limit in LEAST.items() if name in figures}
    return low | {name: figures[name] - limit for name, limit in MOST.items()}


def margins(bench: Bench) -> Iterator[Row]:
    """An impostor counts under the limit that it breaks by the most, since that one it would need to get past last."""
    transform, scans = PrepareScan(open_model().recipe), _real_scans(bench.data)
    items = transform.each(scans)
    real = pd.DataFrame([item.image.facts["quality"] for item in items if item.image])
    caught, passed, made = defaultdict(list), [], 0
    for scan in scans[::47]:
        brain = transform.aligned(scan).brain
        field = brain.grid if scan.space == "mni" else transform.aligned(scan).field
        for name, voxels in impostors(brain):
            fake, made = Volume(torch.from_numpy(np.ascontiguousarray(voxels, np.float32)), brain.affine), made + 1
            try:
                gate.check_intensities(fake)
            except ScanError:
                continue
            figures = evidence.examine(fake, field).figures
            try:
                gate.admit(fake, field, transform.recipe.layout.region)
                passed.append(name)
            except ScanError:
                beyond = _beyond(figures)
                worst = max(beyond, key=lambda figure: beyond[figure])
                caught[worst].append((beyond[worst], figures[worst], name))
    for figure, limit in (LEAST | MOST).items():
        _, value, name = min(caught[figure], default=(0, "", ""))
        nearest = real[figure].min() if figure in LEAST else real[figure].max()
        yield {"Figure": figure, "Limit": limit, "Nearest real": nearest, "Nearest refused": value, "Which is": name}
    warned = sum(any("tissue" in warning for warning in item.warnings) for item in items)
    print(f"{len(real)} of {len(items)} real scans passed, {warned} with a warning of the gate.")
    print(
        f"{made - len(passed)} of {made} impostors were refused. Passed: {pd.Series(passed).value_counts().to_dict()}"
    )


def pictures(bench: Bench) -> Iterator[Row]:
    """Five folds of the Kaggle set by person, against one coronal slice of each OASIS-1 slab."""
    from PIL import Image

    table, layout = pd.read_csv(bench.data / "kac" / "cohort.csv"), picture_layout(size=168)
    sketches = picture_views([bench.data / "kac" / path for path in table["image"]], layout)["sketch"]
    paths = []
    for slab in sorted((bench.data / "oasis1" / "slabs").iterdir()):
        paths.append(bench.scratch / f"{slab.name}.png")
        Image.fromarray(np.rot90(read_volume(slab).voxels[:, 5]).astype(np.uint8)).save(paths[-1])
    coronal, person = picture_views(paths, layout)["sketch"], pd.factorize(table["subject"])[0]
    for fold in range(5):
        likeness = Likeness.of(sketches[person % 5 != fold], len(set(person[person % 5 != fold])))
        held_out, refused = likeness.distances(sketches[person % 5 == fold]), likeness.distances(coronal)
        yield {
            "Fold": fold,
            "Farthest held-out picture": float(held_out.max()),
            "Nearest coronal slice": float(refused.min()),
        }


def cost(bench: Bench) -> Iterator[Row]:
    """The gate's share of ``predict`` on one thread with an empty cache, after a first scan has loaded everything."""
    spent = [0.0]

    def timed(work: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            start, result = time.perf_counter(), work(*arguments)
            spent[0] += time.perf_counter() - start
            return result

        return call

    run("preprocess", data=bench.heads, out=bench.scratch / "aligned", cache_dir=bench.scratch / "other")
    kinds = {
        "raw head, 1 mm": (bench.heads, "native"),
        "raw head, 2 mm": (sorted((bench.data / "ixi" / "t1").iterdir())[:6], "native"),
        "aligned brain": (sorted((bench.scratch / "aligned").glob("*.nii.gz")), "mni"),
        "slab": (sorted((bench.data / "oasis1" / "slabs").iterdir())[:41], "mni"),
    }
    with ExitStack() as patches:
        for owner, name in ((gate, "admit"), (gate, "check_intensities"), (t1, "with_dark_background")):
            patches.enter_context(patch.object(owner, name, timed(getattr(owner, name))))
        for kind, ((first, *rest), space) in kinds.items():
            options = {"space": space, "out": bench.scratch / "out", "threads": 1, "quiet": True}
            run("inference", data=first, **options)
            spent[0] = 0.0
            whole = seconds(lambda rest=rest, options=options: run("inference", data=rest, **options))
            share = f"{spent[0] / (whole - spent[0]):.1%}"
            yield {"Scan": kind, "Seconds": whole / len(rest), "Gate, ms": 1000 * spent[0] / len(rest), "Adds": share}
