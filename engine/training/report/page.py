"""Writes a run's report.html, and the sheet of augmented patches."""

import base64
import io
from collections.abc import Mapping, Sequence
from html import escape
from pathlib import Path

from PIL import Image

from ...base.files import write_atomically
from ...pictures.charts import Lines, line_chart
from ...pictures.sections import View, draw_view

STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #222; background: white; max-width: 1040px; margin: 2em auto;
       padding: 0 1em }
h1, figcaption, td { overflow-wrap: anywhere } h1 { font-size: 1.5em }
th { text-align: left; padding-right: 1.5em; font-weight: 600; vertical-align: top; white-space: nowrap }
.row { display: flex; flex-wrap: wrap; gap: 14px } figure { margin: 0 0 1em } img { max-width: 100% } p { color: #555 }
"""


def write_report(
    path: str | Path,
    title: str,
    facts: Mapping[str, object],
    curves: Mapping[str, Lines],
    views: Sequence[View] = (),
    running: bool = False,
) -> None:
    """Replace `path` atomically by a web page that needs no other file.

    `facts` make a table, and `curves` holds the lines of each chart under its title. There are no charts until some
    line has two points. While `running`, a browser reloads the page by itself.
    """
    has_curve = any(len(line) > 1 for lines in curves.values() for line in lines.values())
    charts = [_figure(name, "svg+xml", line_chart(lines)) for name, lines in curves.items() if has_curve]
    rows = "".join(f"<tr><th>{escape(name)}<td>{escape(str(value))}" for name, value in facts.items())
    page = [
        '<!doctype html><html lang="en"><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        '<meta http-equiv="refresh" content="20">' if running else "",
        f"<title>{escape(title)}</title><style>{STYLE}</style><h1>{escape(title)}</h1><table>{rows}</table>",
        f'<h2>Curves</h2><div class="row">{"".join(charts)}</div>' if charts else "",
    ]
    if views:
        page.append("<h2>Pictures</h2><p>A section, with a cut along z to its right and another below it.</p>")
    page += [_figure(view.caption, "png", _png(draw_view(view))) for view in views]
    write_atomically(Path(path), "\n".join([*page, "</html>"]).encode(errors="replace"))


def _png(picture: Image.Image) -> bytes:
    picture.save(content := io.BytesIO(), "png", compress_level=1)
    return content.getvalue()


def _figure(caption: str, subtype: str, content: bytes) -> str:
    """Return the HTML of a captioned picture, whose file of type image/`subtype` lies within the page."""
    caption, source = escape(caption), f"data:image/{subtype};base64,{base64.b64encode(content).decode()}"
    return f'<figure><figcaption>{caption}</figcaption><img alt="{caption}" src="{source}"></figure>'


def write_sheet(path: str | Path, views: Sequence[View], columns: int = 2) -> None:
    """Save a PNG picture with each patch beside its target, above its caption."""
    cells = [draw_view(view, has_caption=True) for view in views]
    width, height = max(cell.width for cell in cells) + 24, max(cell.height for cell in cells) + 12
    sheet = Image.new("RGB", (width * min(columns, len(cells)), height * -(-len(cells) // columns)), "white")
    for n, cell in enumerate(cells):
        sheet.paste(cell, (12 + n % columns * width, 6 + n // columns * height))
    sheet.save(path, "png")
