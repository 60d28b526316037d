import json

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
from PIL import Image
from skimage import data as samples

from adstage.features.layout import picture_layout
from adstage.features.views import picture_views
from adstage.model.likeness import Likeness
from support import adstage, edited, metrics, predictions

TINY = ["--epochs", 1, "--explain", 0, "--layout::size", 48, "--network_options", '{"pooled": 4, "hidden": 8}']


def saved(path, pixels):
    pixels = np.asarray(pixels, float)
    Image.fromarray((255 * (pixels - pixels.min()) / np.ptp(pixels)).astype("u1")).save(path)
    return path


@pytest.fixture(scope="module")
def strangers(shared, tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("strangers"), np.random.default_rng(0)
    axial = np.asarray(Image.open(min((shared / "kac" / "images").rglob("*.jpg"))).convert("F"))
    colin = nib.load(shared / "heads" / "colin27_brain.nii.gz").get_fdata()
    made = {
        "portrait": samples.astronaut(),
        "screenshot": samples.page(),
        "noise": rng.random(axial.shape),
        "coronal": np.rot90(nib.load(shared / "oasis1" / "slabs" / "OAS1_0010_MR1.nii.gz").dataobj[:, 5]),
        "sagittal": np.rot90(colin[60]),
        "cells": samples.cell(),
        "retina": samples.microaneurysms(),
        "negative": axial.max() - axial,
        "mosaic": np.tile(axial, (2, 2)),
        "zoomed": axial[40:-40, 35:-35],
        "shrunk": np.pad(axial, 30),
        "outline": np.hypot(*np.gradient(axial)),
        "left half": axial * (np.arange(axial.shape[1]) < axial.shape[1] // 2),
    }
    return [saved(folder / f"{name}.png", pixels) for name, pixels in made.items()]


def test_no_held_out_picture_is_refused_and_every_stranger_is(shared, strangers):
    table, layout = pd.read_csv(shared / "kac" / "cohort.csv"), picture_layout(size=168)
    sketches = picture_views([shared / "kac" / path for path in table["image"]], layout)["sketch"]
    person = pd.factorize(table["subject"])[0]
    for trained in (person % 4 != 0, person % 20 == 0):
        likeness = Likeness.of(sketches[trained], len(set(person[trained])))
        assert likeness.distances(sketches[~trained]).max() < 1
    distances = Likeness.of(sketches, 200).distances(picture_views(strangers, layout)["sketch"])
    assert [path.stem for path, distance in zip(strangers, distances, strict=True) if distance <= 1] == []


@pytest.fixture
def pictures(shared, strangers, tmp_path):
    """Four slices of each of 24 people, and a portrait among the first one's."""

    def few(table):
        table = table[table["label"].isin(table["label"].value_counts().index[:2])]
        people = table.drop_duplicates("subject").groupby("label").head(12)["subject"]
        table = table[table["subject"].isin(people)].groupby("subject").nth([0, 10, 20, 30])
        return table.assign(image=[strangers[0], *table["image"][1:]])

    return edited(shared / "kac" / "cohort.csv", tmp_path, few)


def test_a_picture_model_refuses_strangers_in_training_and_later(pictures, strangers, tmp_path, refused):
    adstage("train", "--data", pictures, "--out", tmp_path / "run", *TINY)
    assert "portrait.png does not look like" in pd.read_csv(tmp_path / "run" / "exclusions.csv")["reason"].item()
    good = predictions(tmp_path / "run")["image"].iloc[0]
    refused("predict", good, *strangers[:4], "--run", tmp_path / "run", "--out", tmp_path / "out")
    assert predictions(tmp_path / "out")["status"].str.contains("does not look like").tolist() == [False] + [True] * 4
    stored = json.loads((tmp_path / "run" / "models" / "recipe.json").read_text())["recipe"]["known"]["likeness"]
    assert stored.keys() == {"mean", "spread", "limit"}


def test_cross_validation_goes_on_without_a_stranger(pictures, tmp_path):
    adstage("cv", "--data", pictures, "--folds", 2, "--out", tmp_path / "cv", *TINY)
    assert metrics(tmp_path / "cv")["n"] == 23
    assert "portrait.png" in pd.read_csv(tmp_path / "cv" / "exclusions.csv")["reason"].item()
