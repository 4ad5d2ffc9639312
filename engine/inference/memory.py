"""How much memory a command may use."""

import os
import re
from pathlib import Path

from ..errors import InputError
from ..progress import log

BASE_BYTES = 400_000_000  # Python, the libraries, and the compiler at its peak.


def parse_size(size: str | int) -> int:
    """Bytes, from a number or from text such as 2GB, 500M or 1.5GiB."""
    if not isinstance(size, str):
        return int(size)
    match = re.fullmatch(r"(\d+\.?\d*|\.\d+) *([kmgt])(i?)b?|(\d{7,})", size.strip().lower())
    if not match or not float(match[1] or match[4]):
        raise InputError(f"--memory takes a size with its unit, such as 2GB or 500MB, not '{size}'.")
    return int(match[4] or float(match[1]) * (1024 if match[3] else 1000) ** (" kmgt".index(match[2])))


def warn_if_over(least: int, memory: int) -> None:
    if least > memory:
        log.warning(f"This may take up to {least / 1e6:.0f} MB, which is more than the {memory / 1e6:.0f} MB allowed.")


def machine_memory(membership: Path = Path("/proc/self/cgroup"), root: Path = Path("/sys/fs/cgroup")) -> int:
    """The bytes in this machine, or the least that a cgroup (version 1 or 2) of this process allows."""
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    for line in membership.read_text().splitlines() if membership.exists() else []:
        group = Path(line.split(":", 2)[2].lstrip("/"))
        for folder in (group, *group.parents):
            files = (root / folder / "memory.max", root / "memory" / folder / "memory.limit_in_bytes")
            limits += [int(text) for file in files if file.exists() and (text := file.read_text().strip()).isdigit()]
    return min(limits)
