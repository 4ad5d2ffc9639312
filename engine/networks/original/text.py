"""The `.znn` network file."""

from pathlib import Path

from ...errors import InputError
from ..network import Network
from ..textfile import read_text
from .groups import TYPES, Group, translate


def read_znn(path: Path, seed: int = 0) -> Network:
    return translate(read_groups(path), seed=seed)


def read_groups(path: Path) -> list[Group]:
    """As in ZNN, only two words of a line count, and unknown keys are kept. `#` starts a comment."""
    groups: list[Group] = []
    for number, line in enumerate(read_text(path).split("\n"), 1):
        words, where = line.partition("#")[0].split(), f"{path}, line {number}: "
        if not words:
            continue
        if words[0] not in TYPES and not groups:
            raise InputError(f"{where}'{words[0][:40]}' is in no block. Start one with 'nodes NAME' or 'edges NAME'.")
        if len(words) < 2:
            raise InputError(f"{where}'{words[0][:40]}' has no value. Write a key, a space and a value.")
        if words[0] in TYPES:
            groups.append(Group(words[0], words[1], where))
        else:
            groups[-1].values[words[0]], groups[-1].places[words[0]] = words[1], where
    if not groups:
        raise InputError(f"{path} is empty. A network needs blocks that start with 'nodes NAME' and 'edges NAME'.")
    return groups
