"""The suite on its tiny inputs, without PyTorch."""

import json
import sys

import numpy as np
import pytest
from znn.engine import InputError, bench_suite, ops
from znn.engine.benchmarks.suite import layers
from znn.engine.graph.derivatives import vjp
from znn.engine.runtime.program import Program
from znn.engine.runtime.settings import Settings


@pytest.fixture(autouse=True)
def without_torch(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)


@pytest.mark.slow
def test_every_part_gives_its_rows(znn):
    only = "formats/.*tiny|layers/(conv/flat|relu|loss/square)/tiny|commands/(help|.*tiny/api|eval/tiny)"
    only = f"^(?!.*(many|malis|gradcheck|train/(classes|values)))({only})"
    result = znn("bench", "--suite", "--only", only, "--repeats", 1, "--json")
    rows = {row["name"]: row for row in json.loads(result.stdout)["rows"]}
    assert {"layers/relu/tiny/backward", "commands/eval/tiny/process", "formats/write/zarr/tiny"} <= set(rows)
    for name, row in rows.items():
        assert row["seconds"] > 0
        assert row["ratio"] == (None if name.startswith("layers") else row["seconds"] / row["other"])
    assert "Saved" not in result.stderr
    table = znn("bench", "--suite", "layers,formats", "--only", "/(relu|npy)/tiny", "--repeats", 1).stdout
    assert [line.split()[0] for line in table.splitlines()[2:]] == [
        "layers/relu/tiny/forward",
        "layers/relu/tiny/backward",
        "formats/read/npy/tiny",
    ]


def test_rows_do_without_scikit_image(monkeypatch):
    monkeypatch.setitem(sys.modules, "skimage", None)
    rows = bench_suite(["commands"], "(eval|segment)/tiny/api", 1)
    assert [(row.seconds > 0, row.beside, row.ratio) for row in rows] == [(True, None, None)] * 2


def test_the_backward_pass_that_is_timed_alone_gives_the_true_gradient(monkeypatch):
    made, runner, case = [], layers._runner, layers._cases()["softmax"]
    monkeypatch.setattr(layers, "_runner", lambda *given: made.append(runner(*given)) or made[-1])
    layers._pass(case, (2, 3, 5), "backward", Settings())()
    (_, forward), (_, backward) = made
    x, dy = ops.variable("x", forward["x0"].shape), ops.constant(backward["dy"].copy())
    want = Program({"dx": vjp({ops.softmax(x): dy}, [x])[0]}).run({"x": forward["x0"]})["dx"]
    np.testing.assert_allclose(backward["gradient 0"], want, atol=1e-6)


@pytest.mark.parametrize(
    ("parts", "only", "words"), [(["layer"], None, "mean 'layers'"), ([], "(", "regular"), ([], "nothing", "No row")]
)
def test_a_bad_choice_of_rows_is_refused(parts, only, words):
    with pytest.raises(InputError, match=words):
        bench_suite(parts, only)
