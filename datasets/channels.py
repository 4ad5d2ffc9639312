"""Several volumes as the channels of one."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from .volume import Volume


def joined(volumes: Sequence[Volume], view: str) -> Volume:
    """Return volumes of one z,y,x shape as the channels of one, with the first's name and geometry, and this `view`."""
    return replace(
        volumes[0],
        shape=(sum(volume.shape[0] for volume in volumes), *volumes[0].shape[1:]),
        dtype=np.result_type(*(volume.dtype for volume in volumes)),
        fetch=lambda box: np.concatenate([volume.fetch(box) for volume in volumes]),
        view=view,
        files=[file for volume in volumes for file in volume.files],
        datasets=[dataset for volume in volumes for dataset in volume.datasets],
    )
