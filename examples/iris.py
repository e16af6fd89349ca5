"""A PyTorch-style dataset with a per-sample `transform`, batched into JAX arrays.

The 150 flowers come with scikit-learn, and make seven batches of 20 and one of 10.

    python examples/iris.py
"""

from collections.abc import Callable

import numpy as np
from sklearn.datasets import load_iris

import agnoload as al


class Iris(al.Dataset):
    def __init__(
        self,
        measurements: np.ndarray,
        species: np.ndarray,
        transform: Callable[[np.ndarray], np.ndarray],
    ) -> None:
        self.measurements, self.species, self.transform = measurements, species, transform

    def __len__(self) -> int:
        return len(self.species)

    def __getitem__(self, index: int) -> tuple[np.ndarray, int]:
        return self.transform(self.measurements[index]), int(self.species[index])


def main() -> None:
    measurements, species = load_iris(return_X_y=True)
    mean, spread = measurements.mean(0), measurements.std(0)
    dataset = Iris(measurements, species, transform=lambda sample: (sample - mean) / spread)

    seen = []
    for x, y in al.DataLoader(dataset, batch_size=20, shuffle=True, seed=0, backend="jax"):
        print(f"x {x.dtype}{list(x.shape)}, y {y.dtype}{list(y.shape)}")
        seen.append(x)
    print(f"standard deviations: {np.concatenate(seen).std(0).round(3)}")


if __name__ == "__main__":
    main()
