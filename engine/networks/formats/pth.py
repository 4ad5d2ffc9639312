"""PyTorch's `.pth` files, read as data and without PyTorch.

Such a file is a zip of `NAME/data.pkl`, which is a pickle, and of the tensors' bytes in `NAME/data/KEY`. Python's own
unpickler is not used: even with no class allowed, a few bytes can make it fill the memory or hash for years. This one
knows only the opcodes that build plain data, and it imports and calls nothing that a file names.
"""

import pickletools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from itertools import islice
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from ...errors import InputError
from .archive import Archive, open_archive

MAX_PICKLE_BYTES = 64 << 20
MAX_OPCODES = 10_000_000
"""A log of 4,000 epochs with a score for each of 120 classes takes about 6 million."""

_STORAGES = {
    "torch.FloatStorage": "f4", "torch.HalfStorage": "f2", "torch.DoubleStorage": "f8", "torch.LongStorage": "i8",
    "torch.IntStorage": "i4", "torch.ByteStorage": "u1", "torch.BoolStorage": "?",
}  # fmt: skip
_DICT, _TENSOR = "collections.OrderedDict", "torch._utils._rebuild_tensor_v2"
_PARAMETER = "torch._utils._rebuild_parameter"
_PASSED_OVER = {
    *(f"numpy.{core}.multiarray.{name}" for core in ("core", "_core") for name in ("scalar", "_reconstruct")),
    "numpy.dtype", "numpy.ndarray", "_codecs.encode", "torch.device",
}  # fmt: skip
"""What a checkpoint has in its log and its settings. Each such value is read as None."""
_LITERALS = {
    "BININT", "BININT1", "BININT2", "LONG1", "BINFLOAT", "BINUNICODE", "SHORT_BINUNICODE", "BINBYTES", "SHORT_BINBYTES",
    "NONE",
}  # fmt: skip
_CONSTANTS = {"NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_TAKEN = {"TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3, "APPEND": 1, "SETITEM": 2}  # Their plural forms take all since a mark.


@dataclass(frozen=True)
class _Global:
    """The allowed name of a class or function."""

    name: str


@dataclass(frozen=True)
class _Storage:
    """A flat array, whose bytes `read` returns."""

    dtype: np.dtype
    read: Callable[[], bytes]


@dataclass(frozen=True)
class StoredTensor:
    """A tensor that is read only on request. Its offset and strides count elements of its storage."""

    storage: _Storage
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def read(self) -> np.ndarray:
        """Return the values as a read-only array."""
        content, size = self.storage.read(), self.storage.dtype.itemsize
        last = self.offset + sum((side - 1) * step for side, step in zip(self.shape, self.strides, strict=True))
        if max(last + 1, prod(self.shape)) * size > len(content):
            raise InputError("A tensor is larger than the bytes that hold it. Copy or download the file again.")
        strides = [step * size for step in self.strides]
        return np.ndarray(self.shape, self.storage.dtype, content, self.offset * size, strides)


@contextmanager
def open_pth(path: Path) -> Iterator[Any]:
    """Give what `torch.save` stored: dicts, lists, tuples, numbers, text and `StoredTensor`s to read in the block."""
    with open_archive(path) as archive:
        pickles = [name for name in archive.sizes if name.partition("/")[2] == "data.pkl"]
        if len(pickles) != 1:
            raise InputError(f"{path} is a zip, but not one that torch.save wrote. Check that it is the right file.")
        content = archive.read(pickles[0], min(MAX_PICKLE_BYTES, path.stat().st_size))
        try:
            stored = _unpickle(content, _storages(archive, pickles[0].removesuffix("data.pkl")))
        except InputError as error:
            raise InputError(f"{path}: {error}") from error
        except (ValueError, TypeError, LookupError) as error:
            raise InputError(f"{path} is damaged: its pickle makes no sense. Copy or download it again.") from error
        yield stored


def _storages(archive: Archive, prefix: str) -> Callable[[Any], _Storage]:
    """Return the function that finds the storage for a pickle's persistent id."""
    order = f"{prefix}byteorder"
    endian = ">" if order in archive.sizes and archive.read(order, 16) == b"big" else "<"
    read = cache(archive.read)  # Many tensors may share one storage.

    def find(identifier: Any) -> _Storage:
        match identifier:
            case ("storage", _Global(kind), str(key), _, _):
                return _Storage(np.dtype(endian + _STORAGES[kind]), lambda: read(f"{prefix}data/{key}"))
        raise ValueError

    return find


def _unpickle(content: bytes, find_storage: Callable[[Any], _Storage]) -> Any:
    """Run a pickle's stack machine. `pickletools` documents each opcode. The commonest come first."""
    stack: list[Any] = []
    marks: list[int] = []
    memo: dict[int, Any] = {}
    argument: Any
    for opcode, argument, _ in islice(pickletools.genops(content), MAX_OPCODES):
        name = opcode.name
        if name in ("BINPUT", "LONG_BINPUT", "MEMOIZE"):
            memo[len(memo) if argument is None else argument] = stack[-1]
        elif name in ("BINGET", "LONG_BINGET"):
            stack.append(memo[argument])
        elif name in _LITERALS:
            stack.append(argument)
        elif name in _TAKEN or name in ("TUPLE", "APPENDS", "SETITEMS"):
            start = len(stack) - _TAKEN[name] if name in _TAKEN else marks.pop()
            items, stack[start:] = stack[start:], []
            _collect(name, items, stack)
        elif name == "REDUCE":
            stack.append(_called(stack.pop(-2), stack.pop()))
        elif name == "MARK":
            marks.append(len(stack))
        elif name in _CONSTANTS:
            stack.append(_CONSTANTS[name])
        elif name in ("EMPTY_DICT", "EMPTY_LIST"):
            stack.append({} if name == "EMPTY_DICT" else [])
        elif name == "BINPERSID":
            stack.append(find_storage(stack.pop()))
        elif name in ("GLOBAL", "STACK_GLOBAL"):
            stack.append(_allowed(argument.split(" ") if argument else [stack.pop(-2), stack.pop()]))
        elif name == "BUILD":  # The attributes of a dict, or the state of a value that is passed over.
            stack.pop()
        elif name == "STOP":
            return stack.pop()
        elif name not in ("PROTO", "FRAME"):
            raise InputError(f"Its pickle has the opcode {name}, which plain data does not need. Give another model.")
    raise InputError(f"Its pickle is over the limit of {MAX_OPCODES:,} opcodes. Give another model.")


def _collect(opcode: str, items: list[Any], stack: list[Any]) -> None:
    """Make a tuple of `items`, or add them to the list or dict on top of the stack."""
    if opcode.startswith("TUPLE"):
        stack.append(tuple(items))
    elif opcode.startswith("APPEND"):
        list.extend(stack[-1], items)
    else:  # Only text is kept as a key: other hashes can be made to collide, or to take for ever.
        pairs = zip(items[::2], items[1::2], strict=True)
        dict.update(stack[-1], {key: value for key, value in pairs if isinstance(key, str)})


def _allowed(parts: list[Any]) -> _Global:
    """Return the global with this module and name, if it is one of those that tensors and plain data need."""
    name = ".".join(parts)
    if name not in (_DICT, _TENSOR, _PARAMETER) and name not in _STORAGES and name not in _PASSED_OVER:
        raise InputError(
            f"It asks for {name[:200]!r}, which is neither a tensor nor plain data. "
            "znn runs no code from a model file. Give another model."
        )
    return _Global(name)


def _called(function: Any, arguments: Any) -> Any:
    """Return what stands for the result of a call."""
    match function.name if isinstance(function, _Global) else None, arguments:
        case name, _ if name in _PASSED_OVER:
            return None
        case name, () if name == _DICT:
            return {}
        case name, (StoredTensor() as tensor, *_) if name == _PARAMETER:
            return tensor
        case name, (_Storage() as storage, offset, tuple(shape), tuple(strides), *_) if name == _TENSOR:
            is_short = len(shape) == len(strides) <= 8
            if is_short and all(type(number) is int and 0 <= number < 2**40 for number in (offset, *shape, *strides)):
                return StoredTensor(storage, offset, shape, strides)
    raise ValueError
