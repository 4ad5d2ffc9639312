"""Reading the small text files that describe networks and runs."""

import re
from pathlib import Path

from ..errors import InputError

MAX_BYTES = 1 << 20
MAX_KEY_PARTS = 32
_DEEP_KEY = re.compile(r"""(?:\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+)""" + f"{{{MAX_KEY_PARTS}}}")


def shallow_toml(text: str, path: Path) -> str:
    """The text, unless it has a key like a.b.c of too many parts. tomllib's memory grows with their square."""
    if _DEEP_KEY.search(text):
        raise InputError(f"{path} has a dotted key of over {MAX_KEY_PARTS} parts. Check that it is the right file.")
    return text


def read_text(path: Path) -> str:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"{path} is over the limit of {MAX_BYTES >> 20} MB. Check that it is the right file.")
        return path.read_text("utf-8-sig")
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text ({error.reason}). Save it as UTF-8.") from error
