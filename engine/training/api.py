"""Train a network, from arrays or files."""

import time
from pathlib import Path
from typing import Any

from ..networks.loading import is_trained, load_model
from ..networks.model import Model
from ..progress import log
from .config import Config, make_config
from .folder import Folder
from .material import Material, gather
from .recipe import Recipe, devise
from .report import View, write_sheet

SHEET = 8


def train(config: str | Path | Config | None = None, **settings: Any) -> Model:
    """Train in the run folder `out`, and return the model that is saved there as `model.h5`.

        train(image=raw, label="labels.h5:/cells", out="run", minutes=5)

    `config` is a TOML file, and keywords win over it. They are the fields of `Config`, and the shorthands `image`,
    `label` and `mask`: each an address, a pattern, an array, or a list of them. The same call again resumes.
    With `dry_run`, the plan is logged, `patches.png` is drawn, and the model comes back untrained.
    """
    started = time.monotonic()
    if isinstance(config, Config):
        settings, config = dict(config) | settings, None
    asked = make_config(config, **settings)
    folder = Folder(asked.out)
    with folder.claimed():
        asked = folder.resumed(asked)
        start = load_model(asked.net) if is_trained(asked.net) else None  # type: ignore[arg-type]
        material = gather(asked, start)
        recipe = devise(asked, material, start)
        folder.begin(recipe, material)
        if folder.is_finished(recipe.config) and not asked.dry_run:
            log.info(f"The run in {folder.path} is finished. To train on, give more --minutes or --steps.")
            return folder.result()
        with folder.logged():
            for name, fact in recipe.facts(material).items():
                log.info(f"{name + ':':<14}{fact}")
            if asked.dry_run:
                _draw_patches(recipe, material, folder.sheet)
                return recipe.model

            from .loop import Loop
            from .monitor import Monitor

            model = Loop(recipe, folder, Monitor(recipe, material, folder), started).run()
            log.info(f"Saved {folder.model}, with curves and pictures in {folder.report.name}.")
            return model


def _draw_patches(recipe: Recipe, material: Material, path: Path) -> None:
    views = []
    for index in range(SHEET):
        patch = recipe.sampler[index]
        target = patch.target.astype("float32")
        views.append(View(f"Patch {index + 1}", patch.image, target, None, material.task, patch.known))
    write_sheet(path, views)
    log.info(f"Nothing was trained. The first augmented patches and their targets are in {path}.")
