"""Where the prediction of each of many volumes goes."""

import os
from collections.abc import Callable, Iterable
from os import PathLike, fspath
from pathlib import Path

from ...datasets.cases import case_name, cases_in, without_later_channels
from ...datasets.formats import format_by_suffix, read_stored, split_address
from ...datasets.stores.url import Location, is_url
from ...datasets.volume import Volume
from ...datasets.wildcard import expand
from ..base.options import parse_value
from ..base.shared_options import PathName
from ..errors import InputError
from ..networks.model import Model
from ..networks.steps import Resample


def takes_cases(model: Model) -> bool:
    """Tell whether a model's inputs may be named `CASE_0000`: nnU-Net's models and their offspring, which resample."""
    return any(isinstance(step, Resample) for step in model.before)


def name_outputs(
    volumes: PathName | Iterable[PathName], out: PathName, open_case: Callable[[str], Volume] | None = None
) -> dict[str, str]:
    """Map the address of each output to that of its input.

    A `*` in `out` stands for the text of an input's wildcards, or else for its name. If `out` is a folder, each
    output also keeps its input's format, where that is one that can be written. The results of an earlier run of the
    same command are no inputs, even if a pattern matches them.

    For a model that `takes_cases`, `open_case` opens one. A folder then stands for its cases, each named `CASE`.
    """
    volumes = [volumes] if isinstance(volumes, str | PathLike) else volumes
    volumes = [parse_value("volumes", PathName, volume) for volume in volumes]
    inputs = [(text, address) for volume in volumes for text, address in expand(volume).items()]
    out, is_file = fspath(out), format_by_suffix(split_address(out)[0]) is not None
    is_folder = out.endswith(("/", os.sep)) or os.path.isdir(out)
    if open_case:
        folders = {address: cases_in(address, open_case) for _, address in inputs}
        kept = set(without_later_channels(list(folders), open_case))
        inputs = [(text, each) for text, address in inputs if address in kept for each in folders[address] or [address]]
        is_folder = is_folder or any(folders.values())
    if "*" not in out and len(inputs) == 1 and (is_file or not is_folder):
        return {out: inputs[0][1]}
    if "*" not in out and is_file:
        raise InputError(
            f"There are {len(inputs)} volumes, but {out} is one output. Give a folder, or a name with a * in it "
            "(in quotes), such as 'predictions/*.h5'. If they are the sections of one volume, give their folder."
        )
    named = [(_output(text, address, out, bool(open_case)), address) for text, address in inputs]
    makers = {_place(output): address for output, address in named}
    outputs: dict[str, str] = {}
    for output, address in named:
        if makers.get(_place(address), address) != address and _is_result(address):
            continue
        if outputs.setdefault(output, address) != address:
            raise InputError(
                f"Both {outputs[output]} and {address} would be written to {output}. Name the inputs with a pattern "
                "and the output with a *, or predict them one by one."
            )
    return outputs


def _output(text: str, address: str, out: str, is_case: bool) -> str:
    stem, suffix = _parts(address)
    stem = (is_case and case_name(Path(address))) or stem
    if is_url(out) and "*" not in out:
        return f"{out.rstrip('/')}/{stem}{suffix if suffix == '.precomputed' else '.zarr'}"
    return out.replace("*", text or stem) if "*" in out else os.path.join(out, stem + suffix)


def _place(address: str) -> tuple[Location, str]:
    """Return what two spellings of one result's address have in common."""
    path, dataset = split_address(address)
    kind = format_by_suffix(path)
    return path.resolve(), dataset or (kind and kind.default_dataset) or ""


def _is_result(address: str) -> bool:
    return "znn_job" in read_stored(*split_address(address)).attributes


def _parts(address: str) -> tuple[str, str]:
    """Return a volume's name, and a suffix for its prediction."""
    path, dataset = split_address(address)
    name, kind = path.absolute().name, format_by_suffix(path)
    suffix = next((each for each in (".ome.tif", *(kind.suffixes if kind else ())) if name.lower().endswith(each)), "")
    stem = "_".join([name[: len(name) - len(suffix)], *(dataset.split("/") if dataset else ())])
    return stem, suffix if kind and kind.writer and not kind.default_dataset else ".h5"
