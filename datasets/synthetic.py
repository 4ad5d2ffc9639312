"""A made-up volume with its true labels, for trying things out."""

import numpy as np


def cells(shape: tuple[int, int, int], seed: int = 0, diameter: float = 16) -> tuple[np.ndarray, np.ndarray]:
    """A noisy uint8 image of packed cells with dark membranes and specks, and the cells' ids, from 1."""
    from scipy.ndimage import gaussian_filter
    from scipy.spatial import KDTree

    rng = np.random.default_rng(seed)

    def texture(sigma: float) -> np.ndarray:
        field = gaussian_filter(rng.standard_normal(shape, np.float32), sigma)
        return field / field.std()

    centres = rng.random((max(round(np.prod(shape) / diameter**3), 2), 3)) * shape
    points = np.stack([grid + diameter / 10 * texture(diameter / 4) for grid in np.indices(shape)], axis=-1)
    distances, nearest = KDTree(centres).query(points, k=2)
    ids = nearest[..., 0]
    membrane = np.exp(-np.square((distances[..., 1] - distances[..., 0]) / 1.8)) * (1 + 0.25 * texture(3))
    specks = (texture(1.3) - 1.8).clip(0, 1)
    image = rng.normal(165, 8, len(centres))[ids] - 65 * membrane - 70 * specks + 20 * texture(0.4)
    return image.clip(0, 255).astype(np.uint8), (ids + 1).astype(np.uint32)
