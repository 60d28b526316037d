"""A summary of a model's training images, for images that the T1w gate cannot judge: pictures and other kinds."""

from dataclasses import dataclass

import numpy as np
from scipy.ndimage import gaussian_filter

MOST_FITTED = 4000


def _described(sketches: np.ndarray) -> np.ndarray:
    """Each sketch's brightness and its local amount of detail, as (N, 2, pixels)."""
    values, axes = sketches.astype(np.float32), range(1, sketches.ndim)
    detail = gaussian_filter(np.abs(values - gaussian_filter(values, 1.2, axes=axes)), 2, axes=axes)
    return np.stack([values, detail], 1).reshape(len(values), 2, -1)


def _distances(described: np.ndarray, mean: np.ndarray, spread: np.ndarray) -> np.ndarray:
    return np.sqrt(np.square((described - mean) / spread).mean((1, 2)))


@dataclass(frozen=True)
class Likeness:
    """The mean and spread over all training images of each pixel's brightness and detail, and no single image.

    Both are float16 in hexadecimal. ``limit`` is the root mean square distance, in spreads, that an image may have.
    """

    mean: str
    spread: str
    limit: float

    @classmethod
    def of(cls, sketches: np.ndarray, people: int) -> Likeness:
        """Fitted twice, the second time without the images that the first fit refuses."""
        described = _described(sketches[:: len(sketches) // MOST_FITTED + 1])
        for _ in range(2):
            mean, spread = described.mean(0), described.std(0)
            spread += spread.mean(1, keepdims=True) / 2 + 1e-4  # a pixel that hardly varies must not decide alone
            distances = _distances(described, mean, spread)
            # Training images lie nearer to their own mean than new ones do, the more so the fewer they are.
            limit = max(2 * np.median(distances), 1.5 * np.quantile(distances, 0.9)) * (people + 1) / max(people - 1, 1)
            described = described[distances <= limit]
        return cls(mean.astype("<f2").tobytes().hex(), spread.astype("<f2").tobytes().hex(), round(float(limit), 4))

    def distances(self, sketches: np.ndarray) -> np.ndarray:
        """Each image's distance from the training images, as a share of the limit."""
        mean, spread = (np.frombuffer(bytes.fromhex(text), "<f2").reshape(2, -1) for text in (self.mean, self.spread))
        return _distances(_described(sketches), mean, spread) / max(self.limit, 1e-6)
