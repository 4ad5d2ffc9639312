"""The log of finished blocks: a line of JSON for the job, then one for each block."""

import json
import os
from collections import defaultdict
from collections.abc import Callable, Mapping
from pathlib import Path

from ..box import Box, Triple, triple
from .disk import sync


class Journal:
    """A block is a cell of a grid. The grid may change from one run to the next."""

    def __init__(self, path: Path):
        self.path = path
        self.job: dict[str, str] = {}
        self.met_bad_input = False
        # For each grid (its cells' shape, and a cell's corner modulo that), the checksums by the cells' corners.
        self._done: dict[tuple[Triple, Triple], dict[Triple, int]] = defaultdict(dict)
        text = path.read_bytes() if path.exists() else b""
        whole = text[: text.rfind(b"\n") + 1]
        if whole != text:  # A kill or a full disk tore the last line.
            os.truncate(path, len(whole))
        for line in whole.splitlines():
            self._take(json.loads(line))

    @property
    def has_blocks(self) -> bool:
        return bool(self._done)

    def begin(self, job: Mapping[str, str]) -> None:
        self._done.clear()
        self._append({"job": dict(job)})

    def record(self, cell: Box, checksum: int = 0) -> None:
        """`checksum` is that of the input from which the block was computed."""
        self._append({"block": cell.shape, "start": cell.start, "input": checksum})

    def note_bad_input(self) -> None:
        self._append({"bad input": True})

    def covers(self, box: Box) -> bool:
        """Whether a box is finished, in blocks of this run's grid or of an earlier one's."""
        return any(
            all(cell.start in corners for cell in box.snap(block, origin).blocks(block))
            for (block, origin), corners in self._done.items()
        )

    def unchanged(self, checksum: Callable[[Box], int]) -> dict[Box, int]:
        """The finished cells whose input still has the checksum that it had."""
        cells = {Box.of(block, start): old for (block, _), done in self._done.items() for start, old in done.items()}
        return {cell: old for cell, old in cells.items() if checksum(cell) == old}

    def replaced(self, job: Mapping[str, str], cells: Mapping[Box, int]) -> "Journal":
        """In place of this log, that of another job for which these cells are finished."""
        draft = self.path.with_name("draft")
        draft.unlink(missing_ok=True)
        journal = Journal(draft)
        journal.begin(job)
        for cell, checksum in cells.items():
            journal.record(cell, checksum)
        sync(draft)
        journal.path = draft.replace(self.path)
        return journal

    def _take(self, entry: dict) -> None:
        if "job" in entry:
            self.job = entry["job"]
        elif "block" in entry:
            block, start = triple(entry["block"]), triple(entry["start"])
            self._done[block, triple(map(int.__mod__, start, block))][start] = entry["input"]
        else:
            self.met_bad_input = True

    def _append(self, entry: dict) -> None:
        with self.path.open("a") as file:
            file.write(json.dumps(entry) + "\n")
        self._take(entry)
