"""Every example in the manual runs, on the tiny files of stand_ins.py, or is listed here as one that is only parsed."""

import re
import runpy
import shlex
import shutil
import socket
import sys
import tomllib
from contextlib import chdir
from pathlib import Path
from string import Template
from tempfile import mkdtemp

import numpy as np
import pytest
import stand_ins
import typer
from stand_ins import ROOT
from training.tiny import TINY
from znn.cli.main import app
from znn.engine import load_network, predict
from znn.engine.commands import demo
from znn.engine.networks.model import Model
from znn.engine.training import api

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("examples/**/*.md"))]
FENCE = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.DOTALL | re.MULTILINE)
COMMANDS = typer.main.get_command(app).commands
PARSED_ONLY = {
    r"^znn .*--(slurm|scheduler)\b": "needs a cluster",
    r"^znn bench\b|^znn gradcheck$": "takes minutes, or needs PyTorch",
    r"^python examples/(scaling|benchmark/(networks|nnunet|split))\.py\b": "takes minutes, or needs PyTorch",
    r"^(pip install|python3 -m venv)\b": "needs a registry",
    r"^pytest\b": "is this suite",
}
COMPILED_ONLY = {r"\btorch\b": "needs PyTorch"}
LAUNCHER = re.compile(r"^(\w+=\w+ |mpirun (-\S+ \S+ )+|taskset -c \S+ |\.venv/bin/)+")
"""It is left out, so a command runs as one process: this one."""
FEW_STEPS = 100


def examples():
    for page in PAGES:
        text = page.read_text()
        for found in FENCE.finditer(text):
            line = text.count("\n", 0, found.start()) + 1
            yield pytest.param(page, *found.groups(), id=f"{page.relative_to(ROOT)}:{line}")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("docs") / "run"
    api.train(image=stand_ins.RAW, label=stand_ins.IDS, out=folder, **TINY)
    return folder


@pytest.fixture(scope="module")
def namespaces(run):
    """The Python examples of a page share their variables."""
    given = stand_ins.variables(run)
    return {page: dict(given) for page in PAGES}


@pytest.fixture
def sandbox(tmp_path, monkeypatch):
    """An empty folder, no network, and a `train` that cuts a long run down to the tiny job."""
    train = api.train

    def briefly(config=None, **settings):
        if settings.get("steps", np.inf) > FEW_STEPS:
            settings |= TINY | {"minutes": None, "steps": 3} | ({"widths": None} if "net" in settings else {})
        if "out" in settings and Path(settings["out"]).exists():  # Examples side by side all call theirs `run`.
            shutil.rmtree(settings["out"])
        return train(config, **settings)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(api, "train", briefly)
    monkeypatch.setattr(demo, "train", briefly)
    monkeypatch.setattr(demo, "SHAPES", dict.fromkeys(demo.SHAPES, (24, 32, 32)))
    for name in "getaddrinfo", "socket.connect":
        monkeypatch.setattr(f"{socket.__name__}.{name}", lambda *_: pytest.fail("An example used the network."))


def listed(text, patterns):
    return any(re.search(pattern, text) for pattern in patterns)


def shell_commands(text):
    variables = {}
    for line in re.split(r"\n|&&", text.replace("\\\n", "")):
        if assignment := re.fullmatch(r'(\w+)="(.*)"', line):
            variables[assignment[1]] = assignment[2]
        elif words := shlex.split(LAUNCHER.sub("", Template(line.strip()).substitute(variables)), comments=True):
            yield words


def parse(words):
    match words:
        case ["znn", command, *rest]:
            COMMANDS[command].make_context(command, rest)
        case ["python", script, *_]:
            compile((ROOT / script).read_text(), script, "exec")
        case ["pip", "install", *_, target]:
            extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
            assert set(re.fullmatch(r"(?:\.|znn)\[(.+)]", target)[1].split(",")) <= set(extras)
        case ["pytest", *rest]:
            assert all((ROOT / word).exists() for word in rest if word.startswith("tests"))
        case _:
            assert words == ["python3", "-m", "venv", ".venv"]


def execute(words, page, znn, monkeypatch):
    match words:
        case ["znn", *rest]:
            result = znn(*rest)
            assert result.exit_code == 0, f"{shlex.join(words)}\n{result.stderr}"
        case ["python", script, *_]:
            monkeypatch.setattr(sys, "argv", words[1:])
            runpy.run_path(str(page.parent / script), run_name="__main__")
        case _:
            pytest.fail(f"`{shlex.join(words)}` can neither be run, nor is it in PARSED_ONLY.")


def run_python(page, text, run, namespace):
    """Run an example, after those above it on its page that this process has not run: tests come in any order."""
    blocks = [block for language, block in FENCE.findall(page.read_text()) if language == "python"]
    done = namespace.setdefault("__examples__", set())
    for block in blocks[: blocks.index(text) + 1]:
        if block not in done and not listed(block, COMPILED_ONLY):
            with chdir(mkdtemp(dir=".")):
                stand_ins.provide(block, run)
                exec(compile(block, page.name, "exec"), namespace)
            done.add(block)


@pytest.mark.parametrize("page, language, text", list(examples()))
def test_an_example_works(page, language, text, sandbox, run, namespaces, znn, monkeypatch):
    if text.startswith("$ "):  # Commands, with what they print.
        language, text = "sh", "\n".join(re.findall(r"^\$ (.*)", text, re.MULTILINE))
    stand_ins.provide(text, run)
    match language:
        case "sh" | "":
            for words in shell_commands(text):
                parse(words) if listed(" ".join(words), PARSED_ONLY) else execute(words, page, znn, monkeypatch)
        case "python" if listed(text, COMPILED_ONLY):
            compile(text, page.name, "exec")
        case "python":
            run_python(page, text, run, namespaces[page])
        case "toml" if "[[layer]]" in text:
            Path("net.toml").write_text(text)
            network = load_network("net.toml")
            image = np.stack([stand_ins.RAW[:4]] * network.input_channels)
            prediction = predict(Model(network, normalize="standard"), image)
            assert prediction.shape == (network.output_channels, *image.shape[1:]) and prediction.std() > 0
        case "toml":
            Path("job.toml").write_text(text)
            execute(["znn", "train", "job.toml", "--out", "run"], page, znn, monkeypatch)
        case _:
            assert language == "text", "Tag the block as sh, python, toml, or text for what is no example."
            assert not re.search(r"^znn ", text, re.MULTILINE), "Commands go in a block that is tagged sh."


def flags(*commands):
    return {flag for name in commands for each in COMMANDS[name].params for flag in (*each.opts, *each.secondary_opts)}


def named(text):
    return set(re.findall(r"(?<![\w'-])--?[a-z][\w-]*", text)) - {"--help"}


def test_the_page_of_commands_has_each_with_its_own_flags():
    opening, *sections = re.split(r"^## `znn ", (ROOT / "docs/commands.md").read_text(), flags=re.MULTILINE)
    sections = {re.match(r"\w+", section)[0]: section for section in sections}
    assert set(sections) == set(COMMANDS)
    assert named(opening) and named(opening) <= flags(*COMMANDS)
    assert {name: unknown for name, text in sections.items() if (unknown := named(text) - flags(name))} == {}


def test_commands_within_sentences_have_real_flags():
    quoted = [found for page in PAGES for found in re.findall(r"`znn ([a-z]+)( [^`]*)`", page.read_text())]
    assert quoted
    assert [(name, rest) for name, rest in quoted if named(rest) - flags(name)] == []


def headings(page):
    titles = re.findall(r"^#+ (.*)", FENCE.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}


def test_links_lead_somewhere():
    links = [
        (page, page.parent / (path or page.name), anchor)
        for page in PAGES
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", FENCE.sub("", page.read_text()))
    ]
    assert links
    broken = [(page, to, at) for page, to, at in links if not to.exists() or (at and at not in headings(to))]
    assert [f"{page.name}: {to.name}#{at}" for page, to, at in broken] == []


def test_sections_and_cases_are_split_as_the_examples_say(tmp_path):
    script = runpy.run_path(str(ROOT / "examples/prepare.py"))
    for count, shares, middle, end in (30, (20 / 30, 5 / 30), 20, 25), (250, (130 / 250, 60 / 250), 130, 190):
        parts = script["split"](range(count), range(count), *shares)
        assert parts == {"train": (range(middle),) * 2, "test": (range(middle, end),) * 2}
    stand_ins.hippocampus(tmp_path)
    assert list(script["hippocampus"](tmp_path)) == [f"{'train' if n < 26 else 'test'}/{n:03}" for n in range(23, 31)]


def test_the_neurons_are_prepared_from_their_supervoxels(tmp_path):
    stand_ins.medulla(tmp_path)
    parts = runpy.run_path(str(ROOT / "examples/prepare.py"))["medulla"](tmp_path)
    for part, planes in ("train", slice(8)), ("test", slice(8, 12)):
        np.testing.assert_array_equal(parts[part], (stand_ins.RAW[planes], 7 * stand_ins.IDS[planes]))
