"""`znn bench` of a network, and of single convolutions."""

import json

import pytest
from znn.engine.benchmarks import convolutions
from znn.engine.networks.layers import Activation, Conv
from znn.engine.networks.model import Model
from znn.engine.networks.network import Network


@pytest.fixture
def model(tmp_path):
    layers = [
        Conv(name="a", inputs=("input",), channels=3, size=(1, 3, 3)),
        Activation(name="t", inputs=("a",), function="tanh"),
        Conv(name="b", inputs=("t",), channels=1, size=(1, 1, 1)),
    ]
    Model(Network({"input": 1}, layers), "values").save(tmp_path / "model.h5")
    return tmp_path / "model.h5"


@pytest.mark.parametrize(("mode", "convolutions"), [("infer", 2), ("train", 4)])
def test_bench_of_a_network(znn, model, mode, convolutions):
    result = json.loads(znn("bench", model, "--mode", mode, "--input-shape", "2,9,11", "--json").stdout)
    assert result["seconds"] > 0
    assert result["output_shape"] == [2, 7, 9]
    assert sum(layer["flops"] > 0 for layer in result["layers"]) == convolutions
    assert "conv 1×3×3 of 1, add, tanh" in znn("bench", model, "--mode", mode, "--input-shape", "2,9,11").stdout


@pytest.mark.slow
def test_bench_of_convolutions_and_its_plot(znn, monkeypatch, tmp_path):
    for table in ("LAYERS", "SWEEP"):
        monkeypatch.setattr(convolutions, table, [(4, 4, (1, 3, 3), (2, 8, 8))])
    assert "weight gradient" in znn("bench", "--plot", tmp_path / "plot.png").stdout
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
    (row,) = json.loads(znn("bench", "--json").stdout)["layers"]
    assert list(row["seconds"]["input_gradient"]) == ["direct", "winograd", "fft"]
    assert (row["fft"]["plans"], row["fft"]["calls"]) == (1, 1)
    assert min(row["fft"].values()) > 0
