"""A run's folder: its lock, its log, its config as run, its checkpoint, and the earlier runs that it has held."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any

from ..base.files import require_space, write_atomically
from ..base.locks import locked
from ..base.progress import filtered, log
from ..errors import InputError
from ..networks.model import Model, load_state
from .config import Config

HEADER = "# The settings of this run, written by znn train.\n"
FILES = ("config.toml", "model.h5", "train.log", "report.html", "patches.png", "checkpoint.h5")
"""A run's files, in the order in which they are moved. While the checkpoint is there, the run is whole."""


class _LogFile(logging.FileHandler):
    def handleError(self, record: logging.LogRecord) -> None:
        """Drop a line that a full disk refuses. The next save reports that, and the terminal has the line."""


class Folder:
    """The folder of a run. Nothing in it is read or written unless it is `claimed`."""

    def __init__(self, path: str) -> None:
        self.path = Path(path)
        self.config, self.model, self.log, self.report, self.sheet, self.checkpoint = (self.path / f for f in FILES)
        self.state: dict[str, Any] = {}  # What the checkpoint held beside its model when it was first claimed.
        self.identity: dict[str, Any] = {}  # What each checkpoint records of the run.
        self.superseded: str | None = None  # Why the run that is here must make way, until it has.
        self._written: str | None = None  # The fingerprint of the last model that was saved as model.h5.
        self._seen: tuple[int, ...] | None = None  # The stamp of the checkpoint that was last read or written.

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Keep other commands out. The first claim reads the checkpoint, and later ones refuse another's."""
        self._refuse_foreign()
        is_new = not self.path.exists()
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            with locked(
                self.path / ".lock", f"Another command is training in {self.path}. Stop it, or choose another --out."
            ):
                for name in FILES:  # Drafts are left by a kill during a save.
                    for draft in self.path.glob(f".{name}.*.part"):
                        draft.unlink()
                if (stamp := self._stamp()) and self._seen is None:
                    self.state = load_state(self.checkpoint)
                    if "settings" not in self.state:
                        raise InputError(f"{self.checkpoint} is no checkpoint of znn's. Choose another --out.")
                elif stamp and stamp != self._seen:
                    raise InputError(
                        f"Another run has since been saved in {self.path}. To keep this one, save it in another folder."
                    )
                self._seen = stamp
                yield
        finally:
            if is_new:  # Refused input leaves no trace.
                with suppress(OSError):  # The folder holds a run, or another command is arriving.
                    self.path.rmdir()

    @contextmanager
    def logged(self) -> Iterator[None]:
        """Copy the log's messages to `train.log`. The caller's handlers get only those that they would have anyway."""
        handler, level = _LogFile(self.log, encoding="utf-8", errors="backslashreplace"), log.level
        handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
        wanted = log.getEffectiveLevel()

        def copy(record: logging.LogRecord) -> bool:
            if record.levelno >= logging.INFO:
                handler.handle(record)
            return record.levelno >= wanted

        log.setLevel(min(wanted, logging.INFO))
        try:
            with filtered(copy):
                yield
        finally:
            log.setLevel(level)
            with suppress(OSError):
                handler.close()

    def supersede(self, reason: str) -> None:
        """Treat the folder as that of a new run. The run that is here stays in place until `begin`."""
        self.state, self.superseded = {}, reason

    def begin(self, config: Config) -> None:
        """Write the config as run. First a superseded run moves to the next free folder `earlier/N`, whole."""
        if self.superseded and config.dry_run:
            return
        if self.superseded and self.checkpoint.exists():
            kept = next(path for n in count(1) if not (path := self.path / "earlier" / str(n)).exists())
            kept.mkdir(parents=True)
            for name in FILES:
                with suppress(FileNotFoundError):
                    (self.path / name).rename(kept / name)
            log.warning(f"Starting afresh, as {self.superseded}. The earlier run is kept in {kept}.")
        self.superseded = None
        text = (HEADER + config.replace(dry_run=False, out=str(self.path)).as_toml()).encode()
        if not (self.config.exists() and self.config.read_bytes() == text):
            write_atomically(self.config, text)

    def require_space(self, nbytes: int) -> None:
        """Refuse to start if the run's files, at their largest, would not fit."""
        needed = nbytes - sum(file.stat().st_size for file in (self.model, self.checkpoint) if file.exists())
        require_space(self.path, needed, f"The run in {self.path}", "choose another --out")

    def is_finished(self, config: Config) -> bool:
        """Tell whether the run has spent this budget and been scored."""
        if not self.state.get("finished"):
            return False
        if config.steps:
            return config.steps <= self.state["step"]
        return (config.minutes or 0) <= max(self.state["settings"].get("minutes", 0), self.state["elapsed"] / 60)

    def result(self) -> Model:
        """Return a finished run's model. A `model.h5` that is missing, damaged or stale after a kill is restored."""
        model, found = Model.load(self.checkpoint), self._saved_model()
        if found and found.fingerprint() != self.state.get("replaces"):
            if found.fingerprint() != model.fingerprint():
                log.info(f"{self.model} was edited, and stays so. Delete it to get the trained model back.")
            return found
        model.save(self.model)
        return model

    def save(self, model: Model, state: dict[str, Any]) -> None:
        """Write the checkpoint and then `model.h5`. One that the user has edited gets another name first."""
        found = self._saved_model()
        replaces = found.fingerprint() if found else None
        is_known = replaces in (None, self._written, self.state.get("replaces"))
        if not is_known and replaces != Model.load(self.checkpoint).fingerprint():
            self._set_aside("edited")
            replaces = None
        try:
            model.save(self.checkpoint, state | self.identity | {"replaces": replaces})
            self._seen = self._stamp()
            model.save(self.model)
        except InputError as error:
            resumes = " The last checkpoint is intact, and the same command resumes from it."
            raise InputError(f"{error}{resumes * self.checkpoint.exists()}") from None
        self._written = model.fingerprint()

    def _saved_model(self) -> Model | None:
        """Return what `model.h5` holds, if anything. A file that cannot be read is moved out of the way."""
        try:
            return Model.load(self.model) if self.model.exists() else None
        except InputError:
            self._set_aside("damaged")
            return None

    def _set_aside(self, state: str) -> None:
        names = (self.path / f"model.{state}{f'-{n}' * (n > 1)}.h5" for n in count(1))
        kept = self.model.rename(next(name for name in names if not name.exists()))
        log.warning(f"{self.model} was {state}. It is kept as {kept.name}, and the run's own model takes its place.")

    def _refuse_foreign(self) -> None:
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"{self.path} is a file, but --out names a run's folder. Choose another name.")
        ours = self.config.is_file() and self.config.read_bytes().startswith(HEADER.encode())
        for name in FILES if not ours else ["model.h5"]:
            if (self.path / name).exists() and not self.checkpoint.exists():
                raise InputError(f"{self.path / name} exists, and is of no run that can resume. Choose another --out.")

    def _stamp(self) -> tuple[int, ...]:
        """Return numbers that change whenever the checkpoint is replaced, or none if there is no checkpoint."""
        status = self.checkpoint.stat() if self.checkpoint.exists() else None
        return (status.st_ino, status.st_size, status.st_mtime_ns) if status else ()
