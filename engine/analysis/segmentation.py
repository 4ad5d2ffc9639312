"""From a prediction to a finished volume of ids."""

import os
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import numpy as np

from ...datasets.output import Layout, open_output
from ...datasets.volume import Volume
from ..inference.memory import machine_memory
from ..kernels.machine import available_cores
from ..progress import advance, log
from .blockwise import BLOCK, Fragments
from .reading import as_probabilities
from .recipe import choose_recipe

_THREAD_BYTES = 300 << 20  # What the work on one block takes.


def write_objects(
    prediction: Volume, out: str | os.PathLike | None, options: Mapping[str, Any], threads: int | None, overwrite: bool
) -> np.ndarray | None:
    probabilities = as_probabilities(prediction)
    recipe = choose_recipe(probabilities, options)
    attributes = {"task": "instances", "region": prediction.attributes.get("region")}
    layout = Layout(
        prediction.shape[1:], np.dtype(np.uint32), BLOCK, prediction.voxel_size, attributes, prediction.affine
    )
    job = {"threshold": recipe.threshold, "min size": recipe.min_size, **asdict(recipe.method)}
    job["min peak"] = recipe.min_peak
    if out is not None:
        job["prediction"] = prediction.fingerprint(out)
    threads = min(threads or available_cores(), max(1, machine_memory() // (2 * _THREAD_BYTES)))
    with open_output(out, layout, job, [prediction], overwrite) as output:
        if output.pending:
            fragments = Fragments(probabilities, recipe.method, threads, output.folder)
            objects = fragments.graph.objects(recipe.threshold, recipe.min_size, recipe.min_peak)
            for done, box in enumerate(output.pending, 1):
                output.write(box, objects[fragments.read(box)])
                advance("Writing objects", done, len(output.pending))
            if objects.any():
                log.info("Found %s objects.", f"{objects.max():,}")
            else:
                log.warning("Found no objects. Try a lower --threshold, --background, --min-size or --min-peak.")
    return output.array
