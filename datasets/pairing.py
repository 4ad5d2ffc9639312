"""Which label and mask belong to which image."""

import os
from pathlib import Path
from typing import Any


def locate(source: Any, folder: Path) -> Any:
    """An address, or a list or table of them, made absolute from `folder`. Anything else is left as it is."""
    if isinstance(source, dict):
        return {name: locate(item, folder) for name, item in source.items()}
    if isinstance(source, list | tuple):
        return [locate(item, folder) for item in source]
    return os.path.abspath(folder / os.path.expanduser(source)) if isinstance(source, str | Path) else source


def pair(images: Any, labels: Any, masks: Any, offsets: Any) -> list[dict[str, Any]]:
    return [{"image": images, "label": labels, "mask": masks, "offset": offsets}]
