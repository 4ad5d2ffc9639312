"""Imports run one way: between packages as the architecture page orders them, and with no cycle anywhere."""

import ast
import subprocess
import sys
from graphlib import CycleError, TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
# Each part may import those before it.
ORDER = ["errors", "base", "kernels", "ops", "graph", "runtime", "networks", "torch_backend", "datasets", "parallel"]
ORDER += ["segmentation", "metrics", "pictures", "tasks", "inference", "training", "legacy", "checking", "commands"]
ORDER += ["benchmarks", "engine", "cli"]
FOR_DATASETS = ("znn.datasets", "znn.engine.base", "znn.engine.errors", "znn.engine.kernels.compiler")


def imports(root):
    """For each module, those of ours that it imports: anywhere in its text, by a relative or an absolute name."""
    paths = (path for top in ("cli", "engine", "datasets") for path in (root / top).rglob("*.py"))
    files = {".".join(("znn", *path.relative_to(root).with_suffix("").parts)): path for path in paths}
    graph = {name.removesuffix(".__init__"): set() for name in files}
    for name, path in files.items():
        named = []
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                named += [each.name for each in node.names]
            elif isinstance(node, ast.ImportFrom):
                base = resolve_name("." * node.level + (node.module or ""), name.rpartition(".")[0])
                named += [f"{base}.{each.name}" if f"{base}.{each.name}" in graph else base for each in node.names]
        graph[name.removesuffix(".__init__")].update(each for each in named if each in graph)
    return graph


def part(module):
    return module.removeprefix("znn.").removeprefix("engine.").split(".")[0]


def faults(graph):
    found = [f"{name} has no place in ORDER" for name in sorted({*map(part, graph)} - {*ORDER})]
    for user, used in ((user, used) for user, each in graph.items() for used in sorted(each)):
        is_upward = {part(user), part(used)} <= {*ORDER} and ORDER.index(part(user)) < ORDER.index(part(used))
        if is_upward or (part(user) == "datasets" and not used.startswith(FOR_DATASETS)):
            found.append(f"{user} imports {used}")
    try:
        TopologicalSorter(graph).prepare()
    except CycleError as error:
        found.append(f"cycle: {' <- '.join(error.args[1])}")
    return found


def test_imports_run_one_way():
    graph = imports(ROOT)
    assert sum(map(len, graph.values())) > 500
    assert faults(graph) == []


@pytest.mark.parametrize(
    ("files", "fault"),
    [
        ({"engine/ops/a.py": "import znn.cli.main", "cli/main.py": ""}, "znn.engine.ops.a imports znn.cli.main"),
        ({"datasets/a.py": "from znn.engine import ops", "engine/ops/__init__.py": ""}, "imports znn.engine.ops"),
        ({"cli/a.py": "from . import b", "cli/b.py": "def f():\n    from .a import g"}, "cycle"),
        ({"engine/novel/a.py": ""}, "novel has no place"),
    ],
)
def test_each_kind_of_fault_is_seen(tmp_path, files, fault):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    (found,) = faults(imports(tmp_path))
    assert fault in found


def test_no_class_name_has_two_meanings():
    trees = [
        ast.parse(path.read_text("utf-8"))
        for top in ("cli", "engine", "datasets")
        for path in (ROOT / top).rglob("*.py")
    ]
    names = [
        node.name for tree in trees for node in tree.body if isinstance(node, ast.ClassDef) and node.name[0] != "_"
    ]
    assert len(names) > 100
    assert sorted({name for name in names if names.count(name) > 1}) == []


def test_the_command_line_starts_without_the_engine():
    script = "import sys, znn.cli.main; sys.exit(bool({'numpy', 'numba', 'h5py'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_the_overview_lists_the_commands_without_rich():
    script = "import sys, znn.cli.main as m; m.app(['--help'], standalone_mode=False); sys.exit('rich' in sys.modules)"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0 and result.stdout.count("Count objects, and tabulate") == 1


def test_every_name_of_the_api_loads():
    from znn import engine

    assert all(callable(getattr(engine, name)) for name in engine.__all__)
