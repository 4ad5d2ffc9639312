"""The model that a run starts from, and what a model records of its data for the sake of such a run."""

from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel, SkipValidation, ValidationError

from ...datasets.box import Box, Triple, triple
from ...datasets.volume import Volume
from ..errors import InputError
from ..networks.loading import is_trained, load_model
from ..networks.model import Model, load_state
from ..tasks import find_task
from ..tasks.common.task import Task
from .config import Config
from .parent_steps import as_parent


class Scored(BaseModel):
    """A labelled part of an image, which a model was either validated or trained on."""

    image: str  # By `image_digest`.
    start: Triple  # In the image's voxels.
    stop: Triple
    held_out: bool  # It was taken from the training volumes, and not given for validation.
    source: dict[str, SkipValidation[Any]]  # The settings that open the image and its labels.
    painted: tuple[float, float] = (0, 0)  # If trained on: the labelled voxels, and those that are not 0.

    @property
    def box(self) -> Box:
        return Box(self.start, self.stop)


class DataRecord(BaseModel):
    """What a model keeps in `details["data"]`. All of it is unknown for an imported model."""

    zero: Literal["background", "unlabelled"] | None = None
    ignore: int | None = None
    boundary: bool = False
    corrections: bool = False  # The labels only corrected its own parent, which knew more than they show.
    seen: dict[str, tuple[float, float]] = {}  # By `image_digest`: the labelled voxels, and those that are not 0.
    scored: list[Scored] = []
    learnt: list[Scored] = []  # What it and the models that it corrects were trained on, newest first.


@dataclass(frozen=True)
class Parent:
    """A trained model to fine-tune."""

    model: Model
    name: str  # For messages.
    record: DataRecord
    checkpoint: dict[str, Any]  # For a run of znn 0.3, whose model has no record: the plain state of its checkpoint.
    with_steps: Model | None = None  # The model as it was given, if it carries steps. `model` is without them.

    @property
    def task(self) -> Task | None:
        """The task that it learnt, or None if it records none that this znn has."""
        return find_task(self.model.task)


def open_parent(config: Config) -> Parent | None:
    """Open the model that the setting `net` names, or return None if that is only a description of layers."""
    if not is_trained(config.net):
        return None
    model = load_model(config.net)
    name = config.net if isinstance(config.net, str) else "the given model"
    checkpoint = {} if "data" in model.details or not isinstance(config.net, str) else _checkpoint(Path(config.net))
    meaning = {key: value for key, value in checkpoint.get("settings", {}).items() if key in DataRecord.model_fields}
    try:
        record = DataRecord.model_validate(model.details.get("data", meaning))
    except ValidationError as error:
        raise InputError(f"{name}: the record of its training data is damaged. Give another model.") from error
    if not (model.before or model.after or model.window):
        return Parent(model, name, record, checkpoint)
    if config.normalize not in (None, "none"):
        raise InputError(f"{name} normalises by its own steps, which `znn info` shows. Leave out --normalize.")
    return Parent(as_parent(model), name, record, checkpoint, model)


def _checkpoint(path: Path) -> dict[str, Any]:
    folder = path.parent if path.name in ("model.h5", "checkpoint.h5") else path
    try:
        return load_state(folder / "checkpoint.h5", arrays=False) if (folder / "checkpoint.h5").is_file() else {}
    except InputError:
        return {}


def image_digest(image: Volume) -> str:
    """Name an image by a digest of its shape and some of its voxels, which is the same in any file and format."""
    digest, side = sha256(str(image.shape).encode()), np.array([2, 64, 64])
    for share in (0.25, 0.5, 0.75):
        box = Box.of(side, triple(share * np.array(image.shape[1:]) - side // 2)).intersect(image.box)
        digest.update(np.ascontiguousarray(image.read(box), float).data)
    return digest.hexdigest()[:16]
