"""The segmenter, the reference and the change between scans, on people left out of the segmenter's training."""

import shutil
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import nibabel as nib
import numpy as np
import pandas as pd
from scipy import stats
from sklearn.model_selection import KFold

from adstage.anatomy.change import changes, fit_bands, with_totals
from adstage.anatomy.examples import GREY, LABELS, WHITE
from adstage.anatomy.hemispheres import SIDES, STRUCTURES, TISSUES
from adstage.anatomy.reference import Reference
from adstage.anatomy.segmenter import NUMBERS
from adstage.anatomy.volumes import Measurement, MeasureScan
from adstage.cohort.cohort import find_scans
from adstage.cohort.scans import Scan
from adstage.machine import parallel_map
from adstage.preprocess.cache import Cache
from adstage.stats.figures import wilson_interval
from adstage.study.reference import healthy_scans, pairs_of, repeated_scans
from planting import with_smaller_hippocampi
from tools import Bench, Row, process

TRAINED = set(pd.read_csv(Path(__file__).parents[1] / "data_lists" / "segmenter.csv")["subject"])
FREESURFER = {"hippocampus": "Hippocampus", "temporal_horn": "Inf-Lat-Vent"}


def measured(scans: Sequence[Scan]) -> list[Measurement]:
    return parallel_map(MeasureScan(Cache()), scans, label="Measuring")


def _row(figure: str, people: object, value: object) -> Row:
    return {"Figure": figure, "People": people, "Measured": value}


def _labels_of(own: Measurement) -> np.ndarray:
    path = own.scan.images[0]
    return np.asarray(nib.load(path.parents[1] / "labels" / path.name).dataobj)


def _from(scans: Sequence[Measurement], folder: str) -> list[Measurement]:
    return [own for own in scans if own.scan.images[0].parent.match(folder)]


def _mean(values: pd.Series, digits: int = 3) -> str:
    low, high = stats.t.interval(0.95, len(values) - 1, values.mean(), values.sem())
    return f"{values.mean():.{digits}f} ({low:.{digits}f} to {high:.{digits}f})"


def _correlation(ours: Sequence[float], theirs: Sequence[float], ratio: bool = True) -> str:
    found = stats.pearsonr(ours, theirs)
    text = "{:.3f} ({:.3f} to {:.3f})".format(found.statistic, *found.confidence_interval())
    return f"{text}; ours over theirs {np.mean(np.divide(ours, theirs)):.2f}" if ratio else text


def dice(own: Measurement) -> dict[str, float]:
    ours, theirs = own.labels().data.numpy(), _labels_of(own)
    found = {}
    for place, name in enumerate(STRUCTURES):
        pairs = [(ours == NUMBERS[f"{name}_{side}"], theirs == LABELS[side][place]) for side in SIDES]
        found[name] = float(np.mean([2 * (a & b).sum() / (a.sum() + b.sum()) for a, b in pairs]))
    return found


def _against_labels(unseen: list[Measurement]) -> Iterator[Row]:
    manual, ixi = _from(unseen, "labelled/t1"), _from(unseen, "ixi/t1")
    table = pd.DataFrame(map(dice, manual)).groupby([own.scan.subject for own in manual]).mean()
    for name in STRUCTURES:
        yield _row(f"Dice against manual labels, {name}", len(table), _mean(table[name]))
    for name, numbers in {"grey_matter": GREY, "white_matter": WHITE}.items():
        ratios = pd.Series([own.volumes[name] / np.isin(_labels_of(own), numbers).sum() for own in manual])
        yield _row(
            f"{name} over the manual labels'",
            len(table),
            _mean(ratios.groupby([o.scan.subject for o in manual]).mean()),
        )
    for name, numbers in {
        "hippocampus": (47, 48),
        "lateral_ventricle": (51, 52),
        "intracranial": range(1, 256),
    }.items():
        having = [own for own in ixi if name in with_totals(own.volumes)]
        theirs = [8 * np.isin(_labels_of(own), numbers).sum() for own in having]
        ours = [with_totals(own.volumes)[name] for own in having]
        yield _row(f"r with DLMUSE on IXI, {name}", len(having), _correlation(ours, theirs))


def _against_oasis(data: Path, whole: list[Measurement]) -> Iterator[Row]:
    sizes = pd.read_csv(data / "oasis1" / "oasis_cross-sectional.csv", index_col="ID")
    first = {own.scan.name[:9]: own for own in reversed(whole) if own.scan.name.startswith("OAS1")}
    unseen = {name: own for name, own in first.items() if name not in TRAINED}
    for title, group in {"": unseen, ", with the segmenter's people, whose cavity it was not taught": first}.items():
        ours, theirs = (
            [own.volumes["intracranial"] / 1000 for own in group.values()],
            sizes.loc[[f"{n}_MR1" for n in group]],
        )
        yield _row(f"r with eTIV{title}", len(group), _correlation(ours, theirs["eTIV"]))
    tissue = pd.DataFrame({f"{name}_MR1": own.volumes for name, own in unseen.items()}).T
    shares = (tissue["grey_matter"] + tissue["white_matter"]) / tissue["intracranial"]
    yield _row("r of the brain's share with nWBV", len(unseen), _correlation(shares, sizes["nWBV"][shares.index]))
    theirs = pd.read_csv(data / "oasis1" / "freesurfer_volumes.csv", index_col="subject")
    scans = find_scans(data / "oasis1" / "cohort.csv").scans
    slabs = measured([scan for scan in scans if scan.subject in theirs.index and scan.subject not in TRAINED])
    theirs = theirs.loc[[own.scan.subject for own in slabs]]
    for name, column in FREESURFER.items():
        ours = np.array([with_totals(own.parts)[name] for own in slabs])
        total = theirs[f"Left-{column}"] + theirs[f"Right-{column}"]
        forms = {  # a slab has been scaled to the template
            "ours scaled back by eTIV": (ours * theirs["eTIV"], total),
            "theirs over eTIV": (ours, total / theirs["eTIV"]),
            "neither adjusted": (ours, total),
        }
        for form, pair in forms.items():
            yield _row(f"r with FreeSurfer in slabs, {name}, {form}", len(slabs), _correlation(*pair, ratio=False))


def _difference(pair: Sequence[Measurement], name: str) -> float:
    first, second = (with_totals(own.volumes or own.parts)[name] for own in pair)
    return 100 * (second / first - 1)


def _repeats(pairs: list[list[Measurement]]) -> Iterator[Row]:
    groups = {"labelled/t1": "rescans", "oasis1/heads": "two raw scans", "ixi/*": "2 mm against 1 mm"}
    for folder, title in groups.items():
        own = [sorted(p, key=lambda m: round(m.facts["quality"]["voxel_mm"])) for p in pairs if _from(p, folder)]
        for name in ("hippocampus", "hippocampus_left", "hippocampus_right"):
            yield _row(f"{name}, {title} (%)", len(own), ", ".join(f"{_difference(pair, name):+.1f}" for pair in own))
    slabs = [pair for pair in pairs if _from(pair, "oasis1/slabs") and pair[0].scan.name[:9] not in TRAINED]
    sizes = pd.Series([abs(_difference(pair, "hippocampus")) for pair in slabs])
    yield _row("hippocampus in view, rescans of slabs, mean absolute (%)", len(slabs), _mean(sizes, 1))


def _share_under(centiles: pd.Series) -> str:
    """Sides count apart, but the interval is for as many trials as there are people."""
    share, people = float((centiles < 10).mean()), centiles.index.nunique()
    low, high = wilson_interval(share, people)
    return f"{share:.1%} ({low:.0%} to {high:.0%})"


def _centiles(healthy: list[Measurement]) -> Iterator[Row]:
    people = list({own.scan.subject: own for own in reversed(healthy)}.values())
    found = {}
    for fitted, left_out in KFold(10, shuffle=True, random_state=0).split(people):
        reference = Reference.fit([people[index] for index in fitted], "the other folds")
        found |= {people[index].scan.subject: reference.centiles(people[index]) for index in left_out}
    table = pd.DataFrame(found).T.dropna()
    is_ixi, is_unseen = table.index.str.startswith("IXI"), ~table.index.isin(TRAINED)
    on_ixi = Reference.fit([own for own in people if own.scan.subject.startswith("IXI")], "IXI")
    elsewhere = pd.DataFrame({own.scan.subject: on_ixi.centiles(own) for own in _from(people, "labelled/t1")}).T
    groups = {
        "IXI": table[is_ixi & is_unseen],
        "OASIS, the segmenter's people included": table[~is_ixi],
        "OASIS, on a reference of IXI alone": elsewhere.dropna(),
    }
    for title, group in groups.items():
        for name in (*STRUCTURES, *TISSUES[:2]):
            centiles = group.filter(regex=f"^{name}").stack().droplevel(1)
            text = f"{_share_under(centiles)}; median centile {centiles.median():.0f}"
            yield _row(f"Under the 10th centile, {title}, {name}", len(group), text)


def _planted(bench: Bench, pairs: list[list[Measurement]]) -> Iterator[Row]:
    """Each scan of a pair in turn is the later one. The outline that shrinks is the manual one, where there is one."""
    for pair in pairs:
        band = fit_bands(other for other in pairs if other is not pair)["rescan"]["bands"]["hippocampus"]
        found = []
        for first, second in (pair, pair[::-1]):
            is_manual = bool(_from(pair, "labelled/t1"))
            labels = _labels_of(second) if is_manual else second.labels().data.numpy()
            masks = [labels == number for number in ((47, 48) if is_manual else (17, 53))]
            path = with_smaller_hippocampi(
                second.scan.images[0], masks, 0.04, bench.scratch / f"{second.scan.name}.nii"
            )
            (smaller,) = measured([replace(second.scan, images=(path,))])
            found.append(changes([(0, first), (1, smaller)])["hippocampus"])
        plain = changes([(0, pair[0]), (1, pair[1])])["hippocampus"]
        text = ", ".join(f"{change.percent:+.1f}% ({change.verdict})" for change in found)
        text += f"; unplanted {plain.percent:+.1f}% ({plain.verdict}; band {plain.band_percent:.1f}%, "
        yield _row(
            f"A planted 4% loss, {pair[0].scan.name[:9]}",
            1,
            f"{text}from the others alone {100 * np.expm1(band):.1f}%)",
        )


def _margins(everyone: list[Measurement]) -> Iterator[Row]:
    good = [own for own in everyone if own.status == "ok"]
    doubted = [f"{own.scan.name}: {own.facts['doubts'][0]}" for own in good if own.facts["doubts"]]
    yield _row(
        "Scans refused; with a doubt", len(everyone), f"{len(everyone) - len(good)}; {len(doubted)} {doubted[:5]}"
    )
    figures = pd.DataFrame(
        {"structure": name.rpartition("_")[0], **values}
        | ({"template mm3": own.in_template[name]} if name in own.volumes else {"one_piece": np.nan})
        for own in good
        for name, values in own.facts["plausibility"].items()
    )
    for (name, column), values in figures.melt("structure").dropna().groupby(["structure", "variable"])["value"]:
        yield _row(f"Range, {name}, {column}", len(good), f"{values.min():.4g} to {values.max():.4g}")
    whole = pd.DataFrame([own.volumes for own in good if "intracranial" in own.volumes])
    ranges = {
        "asymmetry": np.exp(abs(np.log(whole["hippocampus_left"] / whole["hippocampus_right"]))),
        "intracranial ml": whole["intracranial"] / 1000,
        "brain's share": (whole["grey_matter"] + whole["white_matter"]) / whole["intracranial"],
    }
    for name, values in ranges.items():
        yield _row(f"Range, {name}", len(whole), f"{values.min():.4g} to {values.max():.4g}")


def accuracy(bench: Bench) -> Iterator[Row]:
    healthy, repeated = measured(healthy_scans(bench.data)), measured(repeated_scans(bench.data))
    heads = measured(find_scans([*bench.heads, *(bench.data / "heads").glob("*T1w.nii.gz")]).scans)
    pairs = pairs_of(healthy + repeated)
    yield from _against_labels([own for own in healthy if own.scan.subject not in TRAINED])
    yield from _against_oasis(bench.data, healthy + heads)
    yield from _repeats(pairs)
    yield from _centiles(healthy)
    yield from _planted(bench, [pair for pair in pairs if _from(pair, "labelled/t1") or _from(pair, "oasis1/heads")])
    slabs = measured(find_scans(bench.data / "oasis1" / "slabs", space="mni").scans)
    yield from _margins(healthy + heads + slabs)


def cost(bench: Bench) -> Iterator[Row]:
    """Whole commands in turn, each with an empty cache."""
    heads = [*bench.heads, *sorted((bench.data / "ixi" / "fine").iterdir())]
    commands = {
        "predict --measure False": ("predict", "--measure", "False"),
        "predict --measure True": ("predict", "--measure", "True"),
        "preprocess": ("preprocess",),
        "measure": ("measure",),
    }
    runs = []
    for _ in range(2):
        for title, (command, *options) in commands.items():
            folders = ("--out", bench.scratch / "run" / "out", "--cache_dir", bench.scratch / "run" / "cache")
            seconds, peak, _ = process("-m", "adstage", command, *heads, *folders, *options)
            runs.append({"Command": title, "Seconds a head": seconds / len(heads), "Peak (GB)": peak})
            shutil.rmtree(bench.scratch / "run")
    summary = pd.DataFrame(runs).groupby("Command", sort=False).agg({"Seconds a head": "mean", "Peak (GB)": "max"})
    yield from summary.reset_index().to_dict("records")
