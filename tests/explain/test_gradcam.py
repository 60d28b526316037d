import nibabel as nib
import numpy as np
import pandas as pd
import pytest
import torch
from monai import transforms
from nibabel.affines import apply_affine
from PIL import Image
from torch import nn

from adstage.explain.gradcam import explain_scan
from adstage.networks.classifier import Classifier
from adstage.study.simulate import simulated_brain
from support import adstage, metrics, predictions, save, views_of

LESION = np.array([-32, -24, 28])  # left, behind and above the centre, so that any flip would show
SLICES = ["--model", "xfasnet", "--layout", '{"spacing": 3, "slice_range": [-32, -16]}']
X_HEAD = ["--network_options", '{"pooled": 7, "hidden": 256, "dropout": 0.2}']
X_AUGMENT = ["--augment", '{"affine": 0.04, "shift": 0.02, "mixup": 1.0}']
BRAIN = ["--model", "gscanet", "--layout::spacing", 6, "--inputs", "t1", "--augment::shift", 0.02]
G_HEAD = ["--network_options", '{"strides": [1, 1, 1, 1], "pooled": [2, 2, 2]}']
GENTLY = ["--epochs", 20, "--batch_size", 6, "--learning_rate", 0.001]  # at the recipes' rates, each CPU ends elsewhere


@pytest.mark.parametrize(
    "options",
    [
        [*SLICES, *X_HEAD, *X_AUGMENT, "--seed", 4],
        [*BRAIN, *G_HEAD],
    ],
)
def test_a_planted_lesion_lights_up_on_the_scans_own_grid(tmp_path, options):
    """A check of geometry. A network's map finds the lesion under these seeds, not under all: see docs/methods.md."""
    rng, rows = np.random.default_rng(0), []
    for number in range(30):
        brain = simulated_brain(0, rng, spacing=4)
        points = apply_affine(brain.affine, np.moveaxis(np.indices(brain.grid.shape), 0, -1))
        voxels = np.where(number % 2 & (np.linalg.norm(points - LESION, axis=-1) < 16), 0.35, brain.data).astype("f4")
        stored = nib.Nifti1Image(voxels, brain.affine).as_reoriented([[2, -1], [0, -1], [1, 1]])
        save(tmp_path / f"{number}.nii", stored.dataobj, stored.affine)
        rows.append((number, f"{number}.nii", ["control", "patient"][number % 2], "mni"))
    pd.DataFrame(rows, columns=["subject", "image", "label", "space"]).to_csv(tmp_path / "c.csv", index=False)
    adstage("train", "--data", tmp_path / "c.csv", "--out", tmp_path / "run", *GENTLY, *options)
    assert metrics(tmp_path / "run")["auc"]["value"] == 1
    called = predictions(tmp_path / "run").query("label == prediction == 'patient'").index
    assert len(called) >= 2
    for name in called:
        heat, scan = nib.load(tmp_path / "run" / "gradcam" / f"{name}.nii.gz"), nib.load(tmp_path / f"{name}.nii")
        assert heat.shape == scan.shape
        np.testing.assert_allclose(heat.affine, scan.affine)
        peak = apply_affine(heat.affine, np.unravel_index(heat.get_fdata().argmax(), heat.shape))
        assert np.linalg.norm(peak - LESION) < 24


@pytest.mark.parametrize("shape", [(40, 30), (40, 30, 12)])
def test_a_map_is_taken_back_through_crops_flips_and_resizing(shape):
    image = np.zeros((1, 1, *shape))
    image[0, 0, 8:12, 18:22] = 1
    layers = [
        (nn.Conv2d if len(shape) == 2 else nn.Conv3d)(1, 2, 1, bias=False),
        nn.Flatten(2),
        nn.AdaptiveAvgPool1d(1),
    ]
    layers[0].weight.data.view(2)[:] = torch.tensor([0.0, 1.0])
    classifier = Classifier(lambda: nn.Sequential(*layers, nn.Flatten()), num_classes=2)
    moves = [
        transforms.BorderPadd("image", [0, 9, 5, 0, 0, 0][: 2 * len(shape)]),
        transforms.CenterSpatialCropd("image", 42),
        transforms.Flipd("image", 0),
        transforms.Rotate90d("image"),
        transforms.Resized("image", (56,) * len(shape)),
    ]
    heat = explain_scan(classifier, views_of([image]).through(transforms.Compose(moves)), 0, 1).maps
    assert np.corrcoef(heat.flatten(), image.ravel())[0, 1] > 0.9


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
