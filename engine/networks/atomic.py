"""Replacing a file in one step."""

import os
from pathlib import Path

from ..errors import InputError


def write_atomically(path: Path, content: bytes) -> None:
    """After a kill or a full disk, `path` holds either what it held or all of `content`."""
    draft = path.with_name(f".{path.name}.{os.getpid()}.part")
    try:
        with draft.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Check the folder and its free space.") from error
    finally:
        draft.unlink(missing_ok=True)
