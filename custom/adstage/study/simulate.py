"""A simulated cohort: the MNI template with graded atrophy, region time series and scores. No person is in it."""

from pathlib import Path

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from scipy.ndimage import gaussian_filter1d

from adstage.files import write_csv
from adstage.preprocess.atlas import REGIONS
from adstage.preprocess.geometry import Grid, Volume, gaussian
from adstage.preprocess.template import HIPPOCAMPUS, template
from adstage.report.brains import write_nifti

CLASSES = ("CN", "MCI", "AD")
MODULES = 6


def _blob(points: torch.Tensor, centre: tuple[float, ...], radii: tuple[float, ...]) -> torch.Tensor:
    """A Gaussian around a point and its mirror image."""
    folded = torch.cat([points[..., :1].abs(), points[..., 1:]], -1)
    return torch.exp(-0.5 * (((folded - torch.tensor(centre)) / torch.tensor(radii)) ** 2).sum(-1))


def simulated_brain(severity: float, rng: np.random.Generator, spacing: float = 2.0) -> Volume:
    """The template, warped at random, with ventricles that grow and hippocampi that shrink from severity 0 to 1."""
    grid = Grid.around((0, -17, 6), [spacing] * 3, [round(side / spacing) for side in (168, 200, 168)])
    source = template().coarser(spacing)
    points = grid.points(torch.ones(grid.shape, dtype=torch.bool)).view(*grid.shape, 3)
    knots = torch.from_numpy(rng.normal(0, 1.4, (1, 3, 10, 12, 10))).float()
    moved = points + F.interpolate(knots, grid.shape, mode="trilinear")[0].movedim(0, -1)
    swelling = (0.4 * severity + rng.normal(0, 0.04)) * _blob(points, (0, -12, 18), (22, 35, 14))
    moved -= swelling[..., None] * (points - torch.tensor([0, -12, 18])) * torch.tensor([1, 0.3, 1])
    unit = torch.from_numpy(source.grid.to_unit()).float()
    brain = F.grid_sample(source.data[None, None], (moved @ unit[:, :3].T + unit[:, 3])[None], align_corners=False)[
        0, 0
    ]
    x, y, z = HIPPOCAMPUS
    fluid = (1.3 * max(severity, 0) * _blob(moved, (x + 2, y, z + 1), (6, 13, 4.5))).clamp(max=1)
    brain = torch.minimum(brain, brain.lerp(torch.tensor(0.25), fluid))
    noise = gaussian(torch.from_numpy(rng.normal(0, 0.025, grid.shape)).float(), [0.4] * 3)
    return Volume((brain ** rng.uniform(0.9, 1.1) + noise * (brain > 0.1)).clamp(min=0), grid.affine)


def simulated_series(severity: float, rng: np.random.Generator, points: int = 150) -> np.ndarray:
    """Signals of 90 regions in six networks, whose coupling weakens from severity 0 to 1."""
    shared = rng.normal(size=(points, MODULES))[:, np.arange(len(REGIONS)) // 2 % MODULES]
    coupling = max(0.8 - 0.4 * severity, 0.05) * rng.uniform(0.7, 1.3, len(REGIONS))
    return gaussian_filter1d(coupling * shared + rng.normal(size=shared.shape), 0.8, axis=0)


def simulate_cohort(
    folder: Path, *, people: int = 72, seed: int = 0, spacing: float = 2.0, overlap: float = 0.12
) -> Path:
    """Write the cohort and return its table.

    Image, connectivity and scores each see the stage (0, 0.5 or 1) through noise of their own, with standard
    deviation ``overlap``, so each holds a part of the signal that the others lack.
    """
    rng, rows = np.random.default_rng(seed), []
    for number in range(people):
        stage, name = number % len(CLASSES), f"sim-{number + 1:03d}"
        image, function, score = stage / 2 + rng.normal(0, overlap, 3)
        brain = simulated_brain(image, rng, spacing)
        write_nifti(
            folder / "t1" / f"{name}.nii.gz",
            (200 * brain.data).clamp(max=255).byte().numpy(),
            brain.affine,
            space="mni",
        )
        write_csv(
            folder / "series" / f"{name}.csv", pd.DataFrame(simulated_series(function, rng).round(4), columns=REGIONS)
        )
        rows.append(
            {"subject": name, "image": f"t1/{name}.nii.gz", "label": CLASSES[stage], "space": "mni"}
            | {"timeseries": f"series/{name}.csv", "mmse": int(np.clip(round(27.5 - 7 * score), 0, 30))}
            | {
                "age": rng.integers(60, 90),
                "sex": rng.choice(["F", "M"]),
                "site": rng.choice(["A", "B"]),
                "source": "simulated",
            }
        )
    write_csv(folder / "cohort.csv", pd.DataFrame(rows))
    return folder / "cohort.csv"
