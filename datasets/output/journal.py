"""The log of finished blocks: a line of JSON for the job, then one for each block."""

import json
import os
from collections import defaultdict
from collections.abc import Mapping
from itertools import product
from pathlib import Path

from ..box import Box, Triple, triple


class Journal:
    def __init__(self, path: Path):
        self.path = path
        self.job: dict[str, str] = {}
        self._done: dict[Triple, set[Triple]] = defaultdict(set)  # For each block shape, the corners of its blocks.
        text = path.read_bytes() if path.exists() else b""
        whole = text[: text.rfind(b"\n") + 1]
        if whole != text:  # A kill or a full disk tore the last line.
            os.truncate(path, len(whole))
        for entry in map(json.loads, whole.splitlines()):
            if "job" in entry:
                self.job = entry["job"]
            else:
                self._done[triple(entry["block"])].add(triple(entry["start"]))

    @property
    def has_blocks(self) -> bool:
        return bool(self._done)

    def begin(self, job: Mapping[str, str]) -> None:
        self.job = dict(job)
        self._done.clear()
        self._append({"job": self.job})

    def record(self, block: Triple, box: Box) -> None:
        self._append({"block": triple(block), "start": box.start})
        self._done[block].add(box.start)

    def covers(self, box: Box) -> bool:
        """Whether a box is finished, in blocks of this run's shape or of an earlier one's."""
        for block, corners in self._done.items():
            steps = (range(a - a % side, b, side) for a, b, side in zip(box.start, box.stop, block, strict=True))
            if corners.issuperset(product(*steps)):
                return True
        return False

    def _append(self, entry: dict) -> None:
        with self.path.open("a") as file:
            file.write(json.dumps(entry) + "\n")
