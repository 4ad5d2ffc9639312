"""Reading YAML 1.2 as plain data, in bounded time and memory."""

import warnings
from typing import Any

from ruamel.yaml import YAML, events
from ruamel.yaml.error import YAMLError

from ....errors import InputError

MAX_BYTES = 1 << 20
MAX_VALUES = 20_000
"""With every alias expanded. A large description has about 2,000."""
MAX_DEPTH = 40


def parse_yaml(content: bytes, name: str) -> Any:
    """Return the data in a file, whose `name` is for messages. No tag makes an object."""
    try:
        with warnings.catch_warnings(action="ignore"):  # Of valid YAML, such as an anchor that is used again.
            _check_size(content, name)
            return YAML(typ="safe", pure=True).load(content)
    except (YAMLError, AssertionError, AttributeError, LookupError, TypeError, ValueError) as error:
        mark = getattr(error, "problem_mark", None)
        cause = " ".join(str(getattr(error, "problem", None) or error).split())[:200]
        raise InputError(f"{name} is not valid YAML{f' in line {mark.line + 1}' if mark else ''}: {cause}.") from error


def _check_size(content: bytes, name: str) -> None:
    """Count the values without building any. An alias counts as all that it stands for."""
    total, sizes, opened = 0, dict[str, int](), list[tuple[str, int]]()
    for event in YAML(typ="safe", pure=True).parse(content):
        if isinstance(event, events.AliasEvent):
            total += sizes.get(event.anchor, 1)
        elif isinstance(event, events.ScalarEvent):
            sizes[event.anchor] = 1 + len(event.value) // 100
            total += sizes[event.anchor]
        elif isinstance(event, events.CollectionStartEvent):
            opened.append((event.anchor, total))
            sizes[event.anchor], total = MAX_VALUES, total + 1  # An alias within itself would never end.
        elif isinstance(event, events.CollectionEndEvent):
            anchor, start = opened.pop()
            sizes[anchor] = total - start
        if total > MAX_VALUES or len(opened) > MAX_DEPTH:
            raise InputError(
                f"{name} is over the limit of {MAX_VALUES:,} values, or that of {MAX_DEPTH} levels. "
                "It may be a YAML bomb. Give another model."
            )
