"""A job's identity: all that decides its result, as text under names that a message can use."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import astuple
from typing import Any

import numpy as np

from ..fingerprint import shortened
from ..frames import frame_suffix
from ..volume import Volume
from .layout import Layout

Identity = dict[str, str]
_SINCE_0_3 = ("geometry", "mask geometry")  # The parts that znn 0.3 did not record.


def identity(job: Mapping[str, Any], layout: Layout) -> Identity:
    """Return the caller's description of a job, with what the layout says of the result."""
    result = {"shape": layout.shape, "output type": np.dtype(layout.dtype), "region": layout.wanted}
    place = {"voxel size": layout.geometry.voxel_size, "geometry": astuple(layout.geometry)}
    return {name: str(value) for name, value in {**job, **result, **place}.items()}


def in_terms_of_0_3(job: Identity) -> Identity:
    """Return the identity that znn 0.3 gave the same job."""
    return {name: shortened(value) for name, value in job.items() if name not in _SINCE_0_3}


def stamp(job: Identity) -> str:
    """Return the digest that a result carries as its attribute `znn_job`."""
    return digest(json.dumps(job, sort_keys=True))


def mask_address(mask: Volume | None) -> str | None:
    """Return a result's attribute `mask`: where the mask can be opened again, "" if nowhere, or None without one."""
    if mask is None:
        return None
    if mask.path is None or mask.view != frame_suffix(mask.frame):
        return ""
    return (f"{mask.path.absolute()}:/{mask.dataset}" if mask.dataset else str(mask.path.absolute())) + mask.view


def digest(text: str) -> str:
    """Return a hash of a text, as 32 hexadecimal digits."""
    return hashlib.sha256(text.encode()).hexdigest()[:32]
