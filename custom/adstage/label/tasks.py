"""MONAI Label's tasks. Each runs the bundle's own inference or training config."""

import os
import tempfile
import threading
from collections.abc import Sequence
from itertools import count
from pathlib import Path
from typing import Any

import nibabel as nib
import nrrd
import numpy as np
import pandas as pd
from monailabel.interfaces.tasks.infer_v2 import InferTask, InferType
from monailabel.interfaces.tasks.strategy import Strategy
from monailabel.interfaces.tasks.train import TrainTask
from scipy.stats import entropy

from adstage.anatomy.segmenter import NUMBERS
from adstage.cohort.cohort import Cohort
from adstage.cohort.scans import Scan
from adstage.data.prepared import Prepared
from adstage.errors import InputError
from adstage.files import read_json, write_csv
from adstage.label.studies import SEGMENTS, Studies
from adstage.model.forms import form_of
from adstage.model.store import Model
from adstage.report.brains import write_nifti
from adstage.workflow.runner import configured, run

REGION_THRESHOLD = 0.5  # of the map's peak
_ONE_AT_A_TIME = threading.Lock()


def assess(model: Model, scans: Sequence[Scan], maps_into: str | None = None) -> tuple[list[Prepared], np.ndarray]:
    """Every scan's status, and the probabilities of those that are ok. Grad-CAM is computed only if it has a folder."""
    options: dict[str, Any] = {
        "run_dir": model.folder,
        "cohort": Cohort(list(scans)),
        "out": maps_into,
        "reports::pages": False,
        "measure": False,
    }
    options["trust"] = list(model.doubts)  # they were checked when the server started
    with _ONE_AT_A_TIME, configured("inference", options | {"explain": None if maps_into else 0}) as workflow:
        get = workflow.parser.get_parsed_content
        get("evaluator").run()
        return get("prepared"), get("evaluator").scores.probabilities


def _segments_file(segments: np.ndarray, affine: np.ndarray, request: dict[str, Any]) -> str:
    """A temporary file in the format that the client asked for."""
    ending = ".nrrd" if str(request.get("result_extension", "")).endswith(".nrrd") else ".nii.gz"
    handle, path = tempfile.mkstemp(ending)
    os.close(handle)
    if ending == ".nrrd":
        lps = np.diag([-1, -1, 1]) @ affine[:3]
        header = {"space": "left-posterior-superior", "space directions": lps[:, :3].T, "space origin": lps[:, 3]}
        nrrd.write(path, segments, header, compression_level=1)
    else:
        write_nifti(Path(path), segments, affine)
    return path


class Stage(InferTask):
    """The probability of each class."""

    def __init__(self, model: Model, studies: Studies) -> None:
        self.model, self.studies = model, studies
        super().__init__(InferType.CLASSIFICATION, model.recipe.classes, len(model.recipe.layout.shape), self.__doc__)

    def is_valid(self) -> bool:
        return True

    def result(self, request: dict[str, Any], maps_into: str | None = None) -> dict[str, Any]:
        scan = self.studies.scan(str(request["image"]), self.studies.described())
        (item,), probabilities = assess(self.model, [scan], maps_into)
        if item.status != "ok":
            raise InputError(f"The scan cannot be assessed: {item.status}.")
        scores = dict(zip(self.model.recipe.classes, probabilities[0].tolist(), strict=True))
        ranked = [{"idx": idx, "label": name, "score": score} for idx, (name, score) in enumerate(scores.items())]
        ranked.sort(key=lambda entry: -scores[str(entry["label"])])
        form = form_of(item.scan, self.model.recipe)
        return {"prediction": ranked, "probabilities": scores, "warnings": item.warnings} | (
            {"form": form} if form else {}
        )

    def __call__(self, request: dict[str, Any]) -> tuple[str | None, dict[str, Any]]:
        return None, self.result(request)


class StageMap(Stage):
    """The Grad-CAM region, as a segment named after the predicted class."""

    def __init__(self, model: Model, studies: Studies) -> None:
        super().__init__(model, studies)
        self.type, self.labels = InferType.SEGMENTATION, {name: n for n, name in enumerate(model.recipe.classes, 1)}

    def __call__(self, request: dict[str, Any]) -> tuple[str | None, dict[str, Any]]:
        with tempfile.TemporaryDirectory() as scratch:
            result = self.result(request, scratch)
            if (file := next(Path(scratch).glob("gradcam/*.nii.gz"), None)) is None:
                raise InputError(f"The scan has {result['warnings'][-1]}.")
            heat = nib.Nifti1Image.from_filename(file)
            values = np.array(heat.dataobj)
        region = (values > REGION_THRESHOLD * values.max()).astype(np.uint8) * (result["prediction"][0]["idx"] + 1)
        return _segments_file(region, heat.affine, request), result | {"label_names": self.labels}


class Anatomy(InferTask):
    """Each side's hippocampus, amygdala, temporal horn and lateral ventricle, with their volumes."""

    def __init__(self, studies: Studies) -> None:
        super().__init__(InferType.SEGMENTATION, SEGMENTS, 3, self.__doc__)
        self.studies = studies

    def is_valid(self) -> bool:
        return True

    def __call__(self, request: dict[str, Any]) -> tuple[str | None, dict[str, Any]]:
        scan = self.studies.scan(str(request["image"]), self.studies.described())
        with _ONE_AT_A_TIME, configured("measure", {}) as workflow:
            measured = workflow.parser.get_parsed_content("result::measure")(scan)
        if measured.status != "ok":
            raise InputError(f"The scan cannot be measured: {measured.status}.")
        labels, renumbered = measured.labels(), np.zeros(256, np.uint8)
        renumbered[[NUMBERS[name] for name in SEGMENTS]] = list(SEGMENTS.values())
        volumes = {name: round(size, 1) for name, size in measured.volumes.items()}
        result = {"label_names": self.labels, "volumes_mm3": volumes, "warnings": measured.warnings}
        return _segments_file(renumbered[labels.data.numpy()], labels.affine, request), result


class MostUncertain(Strategy):
    """The scan without a submitted label whose probabilities have the highest entropy."""

    def __init__(self, model: Model) -> None:
        super().__init__(self.__doc__)
        self.model = model

    def __call__(self, request: dict[str, Any], datastore: Studies) -> dict[str, Any]:
        datastore.refresh()
        items, probabilities = assess(self.model, datastore.readable(datastore.get_unlabeled_images()))
        names = [item.scan.name for item in items if item.status == "ok"]
        if not names:
            return {}
        doubt = entropy(probabilities, axis=1)
        return {"id": names[int(doubt.argmax())], "weight": float(doubt.max())}


class FineTune(TrainTask):
    """Trains the served model further on the labelled scans, split by person, into a new candidate."""

    def __init__(self, model: Model, folder: Path) -> None:
        super().__init__(self.__doc__)
        self.model, self.candidates = model, folder / "candidates"

    def config(self) -> dict[str, Any]:
        return {"max_epochs": 5, "learning_rate": 0.0002}

    def stats(self) -> dict[str, Any]:
        """The test figures of the latest candidate."""
        for path in sorted(self.candidates.glob("*/metrics.json"))[-1:]:
            metrics = read_json(path)
            return {"candidate": str(path.parent), **{name: metrics[name] for name in ("n", "auc", "accuracy")}}
        return {}

    def __call__(self, request: dict[str, Any], datastore: Studies) -> dict[str, Any]:
        given = {name: request.get(name, default) for name, default in self.config().items()}
        if not all(isinstance(value, int | float) for value in given.values()):  # text would be a config expression
            raise InputError("max_epochs and learning_rate must be numbers.")
        rows = []
        for scan in (scan for scan in datastore.readable(datastore.list_images()) if scan.label):
            own = {"subject": scan.subject, "image": str(scan.images[0]), "label": scan.label, "space": scan.space}
            rows.append(scan.cells | own)
        if not rows:
            raise InputError("No scan has a label yet. Submit some, or add a cohort.csv to the studies folder.")
        number = next(f"{n:03d}" for n in count(1) if not any(self.candidates.glob(f"{n:03d}*")))
        table = self.candidates / f"{number}.csv"
        write_csv(table, pd.DataFrame(rows))
        options = {
            "epochs": given["max_epochs"],
            "learning_rate": given["learning_rate"],
            "visits": "all",
            "trust": list(self.model.doubts),
        }
        run("train", data=table, init_from=self.model.folder, out=table.with_suffix(""), **options)
        return self.stats()
