from html.parser import HTMLParser

import numpy as np
import pytest
from matplotlib import rc_context, rcParams
from PIL import Image
from znn.engine.pictures.charts import line_chart
from znn.engine.pictures.colours import Style, class_colours
from znn.engine.pictures.sections import View, draw_view
from znn.engine.tasks import all_tasks
from znn.engine.training.report.page import write_report, write_sheet


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, text):
        self.texts.append(text)


def test_the_page_stands_alone_and_text_stays_text(tmp_path):
    text, volume = '</title><script>"µ&amp;"</script>', np.zeros((3, 5, 7), np.float32)
    lines = {text: [(n, 1 / n) for n in range(1, 5000)], "flat": [(1, 2.0), (2, None), (3, np.nan)], "empty": []}
    view = View(text, volume, volume[None], volume[None], Style(class_colours))
    write_report(tmp_path / "r.html", text, {text: text}, {text: lines}, [view])
    page = Page(tmp_path / "r.html")
    assert "script" not in [tag for tag, _ in page.tags]
    assert sum(text in each for each in page.texts) == 6
    sources = [attributes["src"].partition(";")[0] for _, attributes in page.tags if "src" in attributes]
    assert sources == ["data:image/svg+xml", "data:image/png"]
    assert [path.name for path in tmp_path.iterdir()] == ["r.html"]


def test_a_chart_neither_follows_nor_changes_matplotlibs_settings_and_parses_no_mathtext():
    with rc_context({"text.usetex": True}):
        before = dict.copy(rcParams)
        chart = line_chart({r"$\nonsense$": [(1, 0.5), (2, 0.25), (3, np.inf)], "empty": []}).decode()
        assert dict.copy(rcParams) == before
    assert r"$\nonsense$ 0.25" in chart and "empty" not in chart


def test_a_smaller_truth_lines_up_with_its_image():
    image, truth = np.zeros((1, 20, 40)), np.zeros((1, 10, 20), np.uint8)
    image[0, 8:10, 14:16], truth[0, 3:5, 4:6] = 1, 255
    view = View("", image, truth, truth[None] / 255, Style(class_colours), classes=[0, 255])
    red, _, blue = np.moveaxis(np.asarray(draw_view(view), int)[:185], -1, 0)
    tinted = red - blue > 50
    assert tinted.sum() == 2 * 16 * 16 and (red[tinted] == 255).all()  # Over black, the tint would be dark.


@pytest.mark.parametrize("task", all_tasks(), ids=lambda task: task.name)
@pytest.mark.parametrize("channels", [1, 2, 6])
def test_the_sheet_has_room_for_every_patch(tmp_path, task, channels):
    rng = np.random.default_rng(0)
    view = View("patch", rng.random((2, 1, 9, 12)), rng.random((channels, 1, 9, 12)), None, task.picture)
    write_sheet(tmp_path / "s.png", [view] * 3)
    with Image.open(tmp_path / "s.png") as sheet:
        assert sheet.width > 4 * 320 and sheet.height > 2 * 240
