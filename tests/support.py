import json
import os
import subprocess
import sys
from pathlib import Path

import nibabel as nib
import numpy as np
import pandas as pd
import torch
from mlflow import MlflowClient
from pydicom.dataset import FileDataset, FileMetaDataset
from pydicom.uid import ExplicitVRLittleEndian, MRImageStorage, generate_uid

from adstage.anatomy.volumes import Measurement
from adstage.cli import main
from adstage.cohort.scans import Scan
from adstage.data.prepared import Prepared
from adstage.data.views import Views
from adstage.preprocess.cache import Entry

ROOT = Path(__file__).parents[1]
SHARED = ROOT.parent / "shared" / "data"
SMALL = {
    "xfasnet": ["--model", "xfasnet", "--epochs", 3, "--layout", '{"spacing": 4, "slice_range": [-32, 0]}'],
    "gscanet": ["--model", "gscanet", "--epochs", 2, "--layout::spacing", 8],
}


def adstage(*words, status=0):
    assert main([str(word) for word in words]) == status


def python(*words, **options):
    return subprocess.run([sys.executable, *map(str, words)], capture_output=True, text=True, timeout=400, **options)


def tracked():
    """The client of the tests' MLflow store, and its runs, the latest first."""
    client = MlflowClient(f"sqlite:///{os.environ['ADSTAGE_HOME']}/mlflow.db")
    return client, client.search_runs([client.get_experiment_by_name("adstage").experiment_id])


def metrics(folder):
    return json.loads((folder / "metrics.json").read_text())


def predictions(folder):
    return pd.read_csv(folder / "predictions.csv", dtype={"scan": str, "subject": str}).set_index("scan")


def probabilities(folder):
    return predictions(folder).filter(regex="^p_")


def same_weights(first, second):
    a, b = (torch.load(run / "models" / "model.pt", weights_only=True) for run in (first, second))
    return a.keys() == b.keys() and all(torch.equal(a[name], b[name]) for name in a)


class CachedViews(dict):
    @property
    def facts(self):
        return {"views": len(self["views"])}


def views_of(images, numeric=None, splits=None):
    """Scans of the classes a and b in turn, from an array of views for each."""
    numeric = np.zeros((len(images), 0)) if numeric is None else numeric
    items = [
        Prepared(
            Scan(str(n), str(n), label="ab"[n % 2], split=splits[n] if splits else ""),
            image=CachedViews(views=views.astype(np.float16)),
            numeric=numeric[n].tolist(),
        )
        for n, views in enumerate(images)
    ]
    return Views(items, classes="ab", shape=images[0].shape[1:], numeric_features=numeric.shape[1])


def measurement(volumes, *, name="scan", subject=None, sex="F", voxel_mm=1.0, space="native", cells=None, **numbers):
    """A simulated one, as the cache would hold it."""
    scan = Scan(name, subject or name, cells={"sex": sex, **(cells or {})}, numbers=numbers)
    facts = {"volumes": volumes, "space": space, "quality": {"voxel_mm": voxel_mm}}
    return Measurement(scan, entry=Entry(Path(), facts | {"affine": np.eye(4).tolist(), "shape": [9, 9, 9]}))


def volumes(folder):
    return pd.read_csv(folder / "volumes.csv", dtype={"scan": str, "subject": str}).set_index("scan")


def edited(cohort, folder, change=lambda table: table):
    """A copy of a cohort table with absolute paths, after ``change``."""
    table = pd.read_csv(cohort)
    for column in {"image", "timeseries"} & set(table):
        table[column] = [str(cohort.parent / path) for path in table[column]]
    change(table).to_csv(folder / "edited.csv", index=False)
    return folder / "edited.csv"


def make(folder, files):
    for name, text in files.items() if isinstance(files, dict) else dict.fromkeys(files, "").items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def imported(folder, out, *words):
    adstage("cohort", folder, "--out", out / "cohort.csv", *words)
    return [pd.read_csv(out / name, dtype=str, keep_default_na=False) for name in ("cohort.csv", "cohort_dropped.csv")]


def save(path, voxels, affine=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    nib.save(nib.Nifti1Image(np.asarray(voxels), np.eye(4) if affine is None else affine), path)
    return path


def write_dicom(folder, voxels, affine, description, *, number=1, study="1.2.3", tr=2.3, skip=(), **tags):
    """An axial series from a volume or a run in right, anterior, superior order, with an invented identity."""
    folder.mkdir(parents=True, exist_ok=True)
    series, run = generate_uid(), voxels.reshape(*voxels.shape[:3], -1)
    for instance, (t, z) in enumerate(np.ndindex(run.shape[3], run.shape[2]), 1):
        if z in skip:
            continue
        meta = FileMetaDataset()
        meta.MediaStorageSOPClassUID, meta.TransferSyntaxUID = MRImageStorage, ExplicitVRLittleEndian
        meta.MediaStorageSOPInstanceUID = generate_uid()
        d = FileDataset("", {}, file_meta=meta, preamble=bytes(128), is_implicit_VR=False)
        d.SOPClassUID, d.SOPInstanceUID, d.Modality = MRImageStorage, meta.MediaStorageSOPInstanceUID, "MR"
        d.PatientName, d.PatientID, d.StudyDate, d.StudyTime = "SECRETNAME", "SECRETID", "19990817", "120000"
        d.StudyInstanceUID, d.SeriesInstanceUID, d.SeriesNumber, d.InstanceNumber = study, series, number, instance
        d.SeriesDescription, d.ImageType = f"{description} SECRETNAME", ["ORIGINAL", "PRIMARY"]
        d.RepetitionTime, d.EchoTime, d.AcquisitionNumber = tr * 1000, 3, t + 1
        d.ImageOrientationPatient, d.PixelSpacing = [-1, 0, 0, 0, -1, 0], [affine[1, 1], affine[0, 0]]
        d.ImagePositionPatient = [round(v, 3) for v in (affine @ [0, 0, z, 1])[:3] * [-1, -1, 1]]
        d.SliceThickness, d.Columns, d.Rows = affine[2, 2], *run.shape[:2]
        d.SamplesPerPixel, d.PhotometricInterpretation, d.PixelRepresentation = 1, "MONOCHROME2", 0
        d.BitsAllocated, d.BitsStored, d.HighBit = 16, 16, 15
        d.PixelData = run[:, :, z, t].T.clip(0).astype("<u2").tobytes()
        d.update(tags)
        d.save_as(folder / f"{number}_{instance * 7919 % 100003}.dcm", write_like_original=False)
    return folder
