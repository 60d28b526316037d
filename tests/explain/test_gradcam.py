import json

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
from nibabel.affines import apply_affine
from PIL import Image

from adstage.study.simulate import simulated_brain
from support import adstage, metrics, predictions, save

LESION = np.array([-32, -24, 28])  # left, behind and above the centre, so that any flip would show
MOVES = [
    {"_target_": "SpatialCropd", "keys": "image", "roi_start": [2, 14], "roi_end": [50, 54]},
    {"_target_": "Flipd", "keys": "image", "spatial_axis": 0},
    {"_target_": "Rotate90d", "keys": "image"},
    {"_target_": "Resized", "keys": "image", "spatial_size": [56, 56]},
]


@pytest.mark.parametrize(
    "options",
    [
        ["--model", "xfasnet", "--layout", '{"spacing": 3, "slice_range": [-32, -16]}', "--network_options::stride", 2],
        ["--model", "gscanet", "--layout::spacing", 6, "--inputs", "t1", "--network_options::strides", "[1,1,1,1]"],
        [
            *("--layout", '{"spacing": 3, "slice_range": [-32, -16]}', "--network_options::stride", 2),
            *("--train::deterministic_transforms", json.dumps(MOVES)),
        ],
    ],
)
def test_a_planted_lesion_lights_up_on_the_scans_own_grid(tmp_path, options):
    rng, rows = np.random.default_rng(0), []
    for number in range(30):
        brain = simulated_brain(0, rng, spacing=4)
        points = apply_affine(brain.affine, np.moveaxis(np.indices(brain.grid.shape), 0, -1))
        voxels = np.where(number % 2 & (np.linalg.norm(points - LESION, axis=-1) < 16), 0.35, brain.data).astype("f4")
        stored = nib.Nifti1Image(voxels, brain.affine).as_reoriented([[2, -1], [0, -1], [1, 1]])
        save(tmp_path / f"{number}.nii", stored.dataobj, stored.affine)
        rows.append((number, f"{number}.nii", ["control", "patient"][number % 2], "mni"))
    pd.DataFrame(rows, columns=["subject", "image", "label", "space"]).to_csv(tmp_path / "c.csv", index=False)
    adstage(
        "train", "--data", tmp_path / "c.csv", "--out", tmp_path / "run", "--epochs", 20, "--batch_size", 6, *options
    )
    assert metrics(tmp_path / "run")["auc"]["value"] == 1
    called = predictions(tmp_path / "run").query("label == prediction == 'patient'").index
    assert len(called) >= 2
    for name in called:
        heat, scan = nib.load(tmp_path / "run" / "gradcam" / f"{name}.nii.gz"), nib.load(tmp_path / f"{name}.nii")
        assert heat.shape == scan.shape
        np.testing.assert_allclose(heat.affine, scan.affine)
        peak = apply_affine(heat.affine, np.unravel_index(heat.get_fdata().argmax(), heat.shape))
        assert np.linalg.norm(peak - LESION) < 24


def test_a_mark_lights_up_the_right_way_round_in_a_picture(tmp_path):
    rng, rows = np.random.default_rng(0), []
    for number in range(120):
        pixels = rng.integers(90, 140, (60, 90), dtype=np.uint8)
        pixels[8:20, 62:80] *= 1 - number % 2
        pixels[50:, :10] = 0
        Image.fromarray(pixels).save(tmp_path / f"{number}.png")
        rows.append((number // 4 * 2 + number % 2, f"{number}.png", ["CN", "AD"][number % 2]))
    pd.DataFrame(rows, columns=["subject", "image", "label"]).to_csv(tmp_path / "c.csv", index=False)
    small = ["--epochs", 12, "--batch_size", 16, "--layout::size", 64, "--network_options::pooled", 8]
    adstage("train", "--data", tmp_path / "c.csv", "--out", tmp_path / "run", "--split", "slice", *small)
    assert (metrics(tmp_path / "run")["unit"], metrics(tmp_path / "run")["n"]) == ("slice", 36)
    assert metrics(tmp_path / "run")["accuracy"]["value"] > 0.9
    assert "same people are in training and test" in (tmp_path / "run" / "report.html").read_text()
    adstage("predict", tmp_path / "1.png", "--run", tmp_path / "run", "--out", tmp_path / "out")
    assert predictions(tmp_path / "out")["prediction"].item() == "AD"
    colour = np.ptp(np.array(Image.open(tmp_path / "out" / "gradcam" / "1.png")), axis=2)
    assert colour.shape == (60, 90)
    assert colour[4:24, 58:84].mean() > 4 * colour[:, :45].mean()
