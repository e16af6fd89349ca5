"""Python datasets, as a PyTorch user writes them: each row is `(array, int)`."""

import io
from collections.abc import Sequence
from functools import cached_property

import numpy as np
from PIL import Image

from benchmarks.workloads.base import Batch, Workload

Sample = tuple[np.ndarray, int]


class Floats:
    def __init__(self, rows: int) -> None:
        self._features = np.random.default_rng(0).random((rows, 32), np.float32)

    def __len__(self) -> int:
        return len(self._features)

    def __getitem__(self, row: int) -> Sample:
        return self._features[row], row


class SlowFloats(Floats):
    """Each row takes a loop in pure Python, which holds the GIL."""

    def __getitem__(self, row: int) -> Sample:
        state = int(row)
        for step in range(5000):
            state = (state * 31 + step) % 65_521
        return self._features[row] + np.float32(state), row


class Jpegs:
    """Decodes a 256-pixel JPEG and crops 224. The row picks the crop, so that it can be checked."""

    def __init__(self, rows: int) -> None:
        rng = np.random.default_rng(0)
        self._rows = rows
        self._files = [_photograph(rng) for _ in range(64)]

    def __len__(self) -> int:
        return self._rows

    def __getitem__(self, row: int) -> Sample:
        left, top = row % 33, row % 31
        image = Image.open(io.BytesIO(self._files[row % len(self._files)]))
        return np.array(image.crop((left, top, left + 224, top + 224))), row


def _photograph(rng: np.random.Generator) -> bytes:
    """Smoothed noise, so that there is both detail and redundancy to decode."""
    coarse = Image.fromarray(rng.integers(0, 256, (48, 48, 3), np.uint8))
    file = io.BytesIO()
    coarse.resize((256, 256), Image.Resampling.BICUBIC).save(file, "JPEG", quality=85)
    return file.getvalue()


class PythonSamples(Workload):
    dataset: type[Floats | Jpegs] = Floats

    @cached_property
    def samples(self) -> Floats | Jpegs:
        return self.dataset(self.rows)

    def collate(self, samples: Sequence[Sample]) -> Batch:
        features, labels = zip(*samples, strict=True)
        return {"features": np.array(features), "label": np.array(labels, np.int64)}

    def gather(self, rows: np.ndarray) -> Batch:
        samples = self.samples
        return self.collate([samples[row] for row in rows.tolist()])


class GilSamples(PythonSamples):
    dataset = SlowFloats


class JpegSamples(PythonSamples):
    dataset = Jpegs
