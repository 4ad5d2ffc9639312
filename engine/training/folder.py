"""A run's folder: its lock, its log, its config as run, and its checkpoint."""

import logging
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from ...datasets.voxel_size import question_unit
from ..errors import InputError
from ..networks.atomic import write_atomically
from ..networks.model import Model, load_state
from ..progress import log
from .config import Config
from .material import Material
from .recipe import CHOSEN, Recipe

HEADER = "# The settings of this run, written by znn train.\n"
FILES = ("config.toml", "model.h5", "checkpoint.h5", "train.log", "report.html", "patches.png")
LOCAL = ("out", "threads", "memory", "volumes", "validation")
"""These may differ from rank to rank."""
FREE = (*LOCAL, "minutes", "steps", "accumulate", "save_every", "profile", "dry_run")
"""These may change when a run resumes. Volumes may move: it is their content that must stay."""


class _LogFile(logging.FileHandler):
    def handleError(self, record: logging.LogRecord) -> None:
        """A line is lost on a full disk. The next save reports that, and the terminal has the line."""


class Folder:
    """`state` is what the last checkpoint held beside its model. It is empty for a new run, or if not `claimed`."""

    def __init__(self, path: str) -> None:
        self.path = Path(path)
        self.config, self.model, self.checkpoint, self.log, self.report, self.sheet = (self.path / f for f in FILES)
        self.state: dict[str, Any] = {}
        self.identity: dict[str, Any] = {}

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Keep other commands out, and read the checkpoint."""
        self._refuse_foreign()
        is_new = not self.path.exists()
        self.path.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self.path / ".lock", timeout=0)
        try:
            lock.acquire()
        except Timeout:
            raise InputError(f"Another command is training in {self.path}. Stop it, or choose another --out.") from None
        try:
            for name in FILES:  # Drafts are left by a kill during a save.
                for draft in self.path.glob(f".{name}.*.part"):
                    draft.unlink()
            self.state = load_state(self.checkpoint) if self.checkpoint.exists() else {}
            if self.checkpoint.exists() and "settings" not in self.state:
                raise InputError(f"{self.checkpoint} is no checkpoint of znn's. Choose another --out.")
            yield
        finally:
            if is_new and not self.config.exists():  # Refused input leaves no trace.
                with suppress(OSError):  # Another command may be arriving.
                    Path(lock.lock_file).unlink()
                    self.path.rmdir()
            lock.release()

    @contextmanager
    def logged(self) -> Iterator[None]:
        handler, level = _LogFile(self.log, encoding="utf-8"), log.level
        handler.setLevel(logging.INFO)
        handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
        log.addHandler(handler)
        log.setLevel(min(log.getEffectiveLevel(), logging.INFO))
        try:
            yield
        finally:
            log.removeHandler(handler)
            log.setLevel(level)
            with suppress(OSError):
                handler.close()

    def resumed(self, config: Config, before: dict[str, Any] | None) -> Config:
        """The config with the choices in `before`, the checkpoint's settings. A changed setting is refused."""
        if not before:
            if config.voxel_size:
                question_unit(config.voxel_size)
            return config
        inherited = [*CHOSEN] if config.minutes or config.steps else [*CHOSEN, "minutes", "steps"]
        kept = {key: before[key] for key in inherited if key in before and getattr(config, key) is None}
        if config.output_patch:
            kept.pop("patch", None)
        if isinstance(config.offsets, str) and "offsets" in before:
            is_long = len(before["offsets"]) > 3
            kept |= {"offsets": before["offsets"]} if is_long == (config.offsets == "long") else {}
        config = Config(**dict(config) | kept)
        now = config.as_table()
        changed = [key for key in Config.model_fields if key not in FREE and before.get(key) != now.get(key)]
        self._refuse(
            [f"{key} was {before.get(key, 'not set')} and is now {now.get(key, 'not set')}" for key in changed]
        )
        return config

    def begin(self, recipe: Recipe, material: Material) -> None:
        """Refuse to resume on other data or layers, and write the config as run."""
        if self.state:
            before, now = self.state["fingerprints"], material.fingerprints
            if len(before) != len(now) or self.state["validated"] != len(material.validation):
                self._refuse(["there are other volumes or masks than before"])
            self._refuse([f"{new[0]} has changed" for old, new in zip(before, now, strict=True) if old[1] != new[1]])
            if Model.load(self.checkpoint).network.layers != recipe.model.network.layers:
                self._refuse([f"the layers of {recipe.config.net} have changed"])
        self.identity = {
            "settings": recipe.config.as_table(),
            "fingerprints": material.fingerprints,
            "validated": len(material.validation),
        }
        write_atomically(self.config, (HEADER + recipe.config.model_copy(update={"dry_run": False}).as_toml()).encode())

    def require_space(self, nbytes: int) -> None:
        """Refuse to start if the run's files, at their largest, would not fit."""
        needed = nbytes - sum(file.stat().st_size for file in (self.model, self.checkpoint) if file.exists())
        if needed > (free := shutil.disk_usage(self.path).free):
            raise InputError(
                f"The run needs {needed / 1e6:,.0f} MB more on the disk of {self.path}, which has {free / 1e6:,.0f} MB "
                "free. Make room, or choose another --out."
            )

    def is_finished(self, config: Config) -> bool:
        """Whether the run has spent this budget and been scored."""
        if not self.state.get("finished"):
            return False
        if config.steps:
            return config.steps <= self.state["step"]
        return (config.minutes or 0) <= max(self.state["settings"].get("minutes", 0), self.state["elapsed"] / 60)

    def result(self) -> Model:
        """The checkpoint's model. `model.h5` is written anew if a kill came between the two files."""
        model = Model.load(self.checkpoint)
        if not self.model.exists() or Model.load(self.model).fingerprint() != model.fingerprint():
            model.save(self.model)
        return model

    def save(self, model: Model, state: dict[str, Any]) -> None:
        try:
            model.save(self.checkpoint, state | self.identity)
            model.save(self.model)
        except InputError as error:
            resumes = " The last checkpoint is intact, and the same command resumes from it."
            raise InputError(f"{error}{resumes * self.checkpoint.exists()}") from None

    def _refuse_foreign(self) -> None:
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"{self.path} is a file, but --out names a run's folder. Choose another name.")
        ours = self.config.is_file() and self.config.read_bytes().startswith(HEADER.encode())
        for name in FILES if not ours else ["model.h5"]:
            if (self.path / name).exists() and not self.checkpoint.exists():
                raise InputError(f"{self.path / name} exists, and is of no run that can resume. Choose another --out.")

    def _refuse(self, changes: list[str]) -> None:
        if changes:
            raise InputError(
                f"The run in {self.path} cannot resume: {'; '.join(changes[:8])}. Undo that, or fine-tune its model "
                f"in a new run with --net {self.path} and another --out."
            )
