"""The shipped model's table, from the folder of real scans that docs/benchmarks.md describes.

python -m adstage.study.shipped DATA cohort.csv
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd

from adstage.files import write_csv

TEACHER = {"fs_hippocampus": "Hippocampus", "fs_amygdala": "Amygdala", "fs_temporal_horn": "Inf-Lat-Vent"}
YOUNG_BELOW = 60  # OASIS-1 rated everyone from this age, and describes all who are younger as without dementia
SCANNED_AGAIN = "OAS1_0193"  # the leak audit shows this to be OAS1_0079's head


def shipped_cohort(data: Path) -> pd.DataFrame:
    """OASIS-1's benchmark cohort and its younger people, with the logarithms of FreeSurfer's volumes over eTIV."""
    folder = data.absolute() / "oasis1"
    visits = pd.read_csv(folder / "oasis_cross-sectional.csv").rename(
        columns={"M/F": "sex", "Age": "age", "MMSE": "mmse"}
    )
    visits = visits.assign(subject=visits["ID"].str.removesuffix("_MR1"), image="slabs/" + visits["ID"] + ".nii.gz")
    young = visits[visits["ID"].str.endswith("_MR1") & (visits["age"] < YOUNG_BELOW)].assign(
        label="control", space="mni"
    )
    older = pd.read_csv(folder / "cohort.csv")
    table = pd.concat([older, young[older.columns]])
    table["image"] = [folder / image for image in table["image"]]

    volumes = pd.read_csv(folder / "freesurfer_volumes.csv", index_col="subject")
    for column, name in TEACHER.items():
        table[column] = table["subject"].map(
            np.log((volumes[f"Left-{name}"] + volumes[f"Right-{name}"]) / volumes["eTIV"])
        )
    return table[table["image"].map(Path.exists) & (table["subject"] != SCANNED_AGAIN)]


if __name__ == "__main__":
    write_csv(Path(sys.argv[2]), shipped_cohort(Path(sys.argv[1])))
