"""Texture, graph measures and T1w preprocessing against their peers."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch

from adstage.features import graph_measures, texture_maps
from adstage.preprocess import correction
from adstage.preprocess.geometry import correlation
from adstage.preprocess.reading import read_volume
from adstage.preprocess.template import GRID, template
from adstage.report.brains import write_nifti
from adstage.workflow.runner import run
from tools import Bench, Row, process, seconds

TEXTURE = """
import sys, numpy, adstage.features
grey = numpy.load(sys.argv[1])
adstage.features.texture_maps(grey, grey >= 0, levels=16, planar=False)
"""


def _row(work: str, ours: float, peer: str, theirs: float, remark: str = "") -> Row:
    return {
        "Work": work,
        "adstage (s)": ours,
        "Peer": peer,
        "Peer (s)": theirs,
        "Ratio": theirs / ours,
        "Remark": remark,
    }


def features(bench: Bench) -> Iterator[Row]:
    brain = template().data.numpy()
    grey = np.where(brain > 0, (brain * 15.99).astype(np.int8), -1)
    np.save(bench.scratch / "grey.npy", grey)
    ours = seconds(lambda: texture_maps(grey, grey >= 0, levels=16, planar=False), 5)
    remark = f"{(grey >= 0).sum():,} voxels; peak {process('-c', TEXTURE, bench.scratch / 'grey.npy')[1]:.2f} GB"
    yield _row("3D texture", ours, "PyRadiomics", bench.peer("radiomics", bench.scratch / "grey.npy"), remark)
    path = bench.data / "gretna" / "sub-50030_r.txt"
    matrix = np.loadtxt(path)
    yield _row("Graph measures", seconds(lambda: graph_measures(matrix), 5), "bctpy", bench.peer("bctpy", path))


def _fit(path: Path) -> str:
    """Correlation with the template inside its brain, and the overlap of the two brains."""
    brain, inside = read_volume(path).volume.on(GRID).data, template().data > 0
    found = brain > 0.1 * brain[inside].median()
    dice = 2 * (found & inside).sum() / (found.sum() + inside.sum())
    return f"r {correlation(brain[inside], template().data[inside]):.3f}, Dice {dice:.3f}"


def _error_removed(bench: Bench) -> str:
    """The share of an added bias and noise that each pair of corrections takes out of Colin27's brain."""
    truth = read_volume(bench.data / "heads" / "colin27_brain.nii.gz").volume
    mask, noise = truth.data > 0, 7 * torch.randn(2, *truth.grid.shape, generator=torch.Generator().manual_seed(1))
    x, y, z = torch.meshgrid(*(torch.linspace(-1, 1, side) for side in mask.shape), indexing="ij")
    gain = torch.exp(0.3 * torch.sin(2 * y + 0.5) * torch.cos(z) - 0.25 * x)
    spoiled = torch.hypot(truth.data * gain + noise[0], noise[1]) * mask
    write_nifti(bench.scratch / "spoiled.nii", spoiled.numpy(), truth.affine)
    bench.peer("ants_corrections", bench.scratch / "spoiled.nii", bench.scratch / "ants.nii")
    flat = spoiled / correction.bias_field(spoiled, mask)

    def error(image: torch.Tensor) -> float:
        return float((image[mask] / image[mask].mean() - truth.data[mask] / truth.data[mask].mean()).std())

    results = (
        correction.denoise(flat, correction.noise_level(flat, mask)),
        read_volume(bench.scratch / "ants.nii").volume.data,
    )
    ours, theirs = (1 - error(image) / error(spoiled) for image in results)
    return f"error removed {ours:.0%} against {theirs:.0%}"


def t1(bench: Bench) -> Iterator[Row]:
    target, result, head = bench.scratch / "template.nii", bench.scratch / "peer.nii", bench.heads[1]
    write_nifti(target, template().data.numpy(), GRID.affine)
    run("preprocess", data=bench.data / "heads" / "colin27_T1w.nii.gz", out=bench.scratch / "warm-up")
    ours = seconds(lambda: run("preprocess", data=bench.heads, out=bench.scratch / "ours")) / len(bench.heads)
    fit = _fit(bench.scratch / "ours" / head.name.replace(".nii", "_mni.nii"))
    ants = bench.peer("ants_chain", head, target, result)
    remark = f"fit {fit} against {_fit(result)}; {_error_removed(bench)}"
    yield _row("A head in a batch", ours, "deepbet and ANTsPy", ants, remark)
    for registrar in ("elastix", "greedy"):
        theirs = bench.peer("itk_chain", head, target, result, registrar)
        yield _row("A head in a batch", ours, f"deepbet, ITK and {registrar}", theirs, f"peer's fit {_fit(result)}")
    cold, peak, _ = process(
        "-m", "adstage", "predict", head, "--cache_dir", bench.scratch / "new", "--out", bench.scratch / "one"
    )
    yield _row(
        "One head to its report, cold", cold, "deepbet and ANTsPy, preprocessing only", ants, f"peak {peak:.2f} GB"
    )
