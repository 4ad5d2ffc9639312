"""Reading the small text files that describe networks and runs."""

import re
import tomllib
from pathlib import Path
from typing import Any

from ..errors import InputError

MAX_BYTES = 1 << 20
MAX_KEY_PARTS = 32
_DEEP_KEY = re.compile(r"""(?:\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+)""" + f"{{{MAX_KEY_PARTS}}}")


def read_text(path: Path, limit: int = MAX_BYTES) -> str:
    try:
        if path.stat().st_size > limit:
            raise InputError(f"{path} is over the limit of {limit >> 20} MB. Check that it is the right file.")
        return path.read_text("utf-8-sig")
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text. If it is the right file, save it as UTF-8.") from error


def read_toml(path: Path, limit: int = MAX_BYTES) -> dict[str, Any]:
    return parse_toml(read_text(path, limit), path)


def parse_toml(text: str, path: Path) -> dict[str, Any]:
    if _DEEP_KEY.search(text):  # tomllib's memory grows with the square of the parts of a key like a.b.c.
        raise InputError(f"{path} has a dotted key of over {MAX_KEY_PARTS} parts. Check that it is the right file.")
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}.") from error
    except RecursionError as error:
        raise InputError(f"{path} nests its brackets too deeply. Check that it is the right file.") from error
