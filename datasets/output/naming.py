"""Where the result of each of many files goes."""

import os
from collections.abc import Sequence
from os import fspath
from pathlib import Path

from ...engine.base.shared_options import PathName
from ...engine.errors import InputError
from ..formats import format_by_suffix, split_address, split_suffix
from ..frames import located, split_frame
from ..series import SeriesFile, stem_of
from ..stores.url import Location, is_url

_NARROW = ("picture", "mrc")  # The formats that cannot hold every result: PNG has no fractions, and MRC few ids.


def is_one_file(out: PathName | None) -> bool:
    """Tell whether an output can hold only one volume or time-lapse, being no folder and having no `*`."""
    return out is None or ("*" not in fspath(out) and format_by_suffix(split_address(out)[0]) is not None)


def name_outputs(files: Sequence[SeriesFile], out: PathName) -> dict[str, SeriesFile]:
    """Map the address of each output to its input.

    A `*` in `out` stands for the text of an input's wildcards, or else for its name. If `out` is a folder, each
    output also keeps its input's format, where that can hold any result. The results of an earlier run of the same
    command are no inputs, even if a pattern matches them.
    """
    out = fspath(out)
    is_folder = out.endswith(("/", os.sep)) or os.path.isdir(out) or bool(files[0].name and not Path(out).suffix)
    if not isinstance(files[0].source, str) or (len(files) == 1 and "*" not in out and not is_folder):
        return {out: files[0]}
    if is_one_file(out):
        if len(files) == 1:
            return {out: files[0]}
        raise InputError(
            f"There are {len(files)} volumes, but {out} is one output. Give a folder, or a name with a * in it "
            "(in quotes), such as 'results/*.h5'. If they are the sections of one volume, give their folder."
        )
    named = [(_output(file, out), file) for file in files]
    makers = {_place(output): file.source for output, file in named}
    outputs: dict[str, SeriesFile] = {}
    for output, file in named:
        address = file.source
        if makers.get(_place(address), address) != address and "znn_job" in located(address).stored.attributes:
            continue
        if (other := outputs.setdefault(output, file).source) != address:
            raise InputError(
                f"Both {other} and {address} would be written to {output}. Name the inputs with a pattern and the "
                "output with a *, or take them one by one."
            )
    return outputs


def _output(file: SeriesFile, out: str) -> str:
    path, stem = split_address(split_frame(file.source)[0])[0], file.stem or stem_of(file.source)
    kind, suffix = format_by_suffix(path), split_suffix(path)[1]
    if "*" in out:
        return out.replace("*", file.text or stem)
    if is_url(out):
        return f"{out.rstrip('/')}/{stem}{suffix if suffix == '.precomputed' else '.zarr'}"
    is_kept = kind and kind.writer and not kind.default_dataset and kind.module not in _NARROW
    return os.path.join(out, stem + (suffix if is_kept else ".h5"))


def _place(address: str) -> tuple[Location, str]:
    """Return what two spellings of one result's address have in common."""
    path, dataset = split_address(address)
    kind = format_by_suffix(path)
    return path.resolve(), dataset or (kind and kind.default_dataset) or ""
