import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from znn.engine import ops
from znn.engine.errors import InputError
from znn.engine.graph.regions import needed
from znn.engine.networks import layers as L
from znn.engine.networks.loading import load_network
from znn.engine.networks.network import Network
from znn.engine.networks.summary import summarize


def triples(low, high):
    return st.tuples(*[st.integers(low, high)] * 3)


PADDING = st.tuples(*[st.tuples(st.integers(0, 1), st.integers(0, 1))] * 3)
STEPS = st.one_of(
    st.tuples(
        st.just(L.Conv),
        st.fixed_dictionaries(
            {
                "channels": st.just(1),
                "size": triples(2, 4),
                "stride": triples(1, 2),
                "dilation": triples(1, 2),
                "padding": PADDING,
            }
        ),
    ),
    st.tuples(st.just(L.MaxPool), st.fixed_dictionaries({"size": triples(1, 3), "ceil": st.booleans()})),
    st.tuples(
        st.just(L.ConvTranspose),
        st.fixed_dictionaries(
            {"channels": st.just(1), "size": triples(2, 4), "stride": triples(1, 2), "padding": PADDING}
        ),
    ),
    st.tuples(st.just(L.Crop), st.fixed_dictionaries({"margins": PADDING})),
    st.tuples(st.just(L.Pad), st.fixed_dictionaries({"padding": PADDING})),
    st.tuples(
        st.just(L.Resize),
        st.fixed_dictionaries({"factor": triples(1, 3), "mode": st.sampled_from(["nearest", "linear"])}),
    ),
)


@given(st.lists(STEPS, min_size=1, max_size=4), triples(1, 30))
def test_legal_sizes_give_the_predicted_output(steps, wish):
    layers = [kind(name=f"{i + 1}", inputs=(f"{i}",), **settings) for i, (kind, settings) in enumerate(steps)]
    network = Network({"0": 1}, layers)
    shape = network.geometry.legal(wish)
    assert all(n >= least for n, least in zip(shape, wish, strict=True))
    assert network.build(ops.variable("x", (1, 1, *shape))).output.shape[2:] == network.geometry.output_shape(shape)


def test_field_of_view_is_what_the_graph_reads():
    network = load_network("unet", voxel_size=(10, 4, 4), widths=(2, 3, 4))
    x = ops.variable("x", (1, 1, 128, 128, 128))
    y = network.build(x).output
    reach = []
    for at in range(64, 68):
        region = needed({y: (range(1), range(1), *[range(at, at + 1)] * 3)})[x]
        reach.append([(span[0] - at, span[-1] - at) for span in region[2:]])
    assert network.geometry.fov == tuple(np.max(reach, (0, 2)) - np.min(reach, (0, 2)) + 1)


def test_unpadded_unet_takes_the_sizes_of_the_paper():
    layers, skips = [], []

    def add(kind, *more, **settings):
        layers.append(kind(name=f"{len(layers) + 1}", inputs=more or (f"{len(layers)}",), **settings))
        return layers[-1].name

    for level in range(9):
        if level > 4:
            up = add(L.ConvTranspose, channels=1, size=(1, 2, 2), stride=(1, 2, 2))
            add(L.Concat, add(L.Crop, skips.pop(), up), up)
        for _ in range(2):
            last = add(L.Conv, channels=1, size=(1, 3, 3))
        if level < 4:
            skips.append(last)
            add(L.MaxPool, size=(1, 2, 2))
    geometry = Network({"0": 1}, layers).geometry
    assert geometry.legal((1, 570, 578), "nearest") == geometry.input_shape((1, 388, 380 + 1)) == (1, 572, 572)
    assert geometry.output_shape((1, 572, 572)) == (1, 388, 388)
    assert not geometry.padded


@pytest.mark.parametrize(
    ("voxel_size", "stride", "first"),
    [
        (None, (4, 4, 4), (3, 3, 3)),
        ((50, 4, 4), (1, 4, 4), (1, 3, 3)),
        ((8, 4, 4), (2, 4, 4), (1, 3, 3)),
        ((1, 9, 1), (4, 1, 4), (3, 1, 3)),
    ],
)
def test_unet_follows_the_voxel_size(voxel_size, stride, first):
    network = load_network("unet", voxel_size=voxel_size, widths=(2, 3, 4))
    assert (network.geometry.stride, network.layers[0].size) == (stride, first)
    assert network.geometry.shrink == (0, 0, 0) and not network.patch_statistics


@pytest.mark.parametrize(
    ("name", "fov", "parameters"),
    [
        ("n4", [1, 95, 95], 219_290),
        ("VD2D3D", [5, 85, 85], 296_486),
        ("n337", [85] * 3, 871_603),
        ("n726", [117] * 3, 8_880_803),
    ],
)
def test_presets_match_their_originals(name, fov, parameters):
    summary = summarize(name)
    assert (summary["field_of_view"], summary["parameters"]) == (fov, parameters)


def test_cost_counts_each_layer_at_its_resolution():
    layers = [
        L.Conv(name="a", inputs=("x",), channels=8, size=(3, 3, 3), stride=(2, 2, 2)),
        L.ConvTranspose(name="b", inputs=("a",), channels=3, size=(2, 2, 2), stride=(2, 2, 2)),
    ]
    assert [row["multiply_adds"] for row in summarize(Network({"x": 2}, layers))["layers"]] == [2 * 27, 8 * 3]


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"net": "unett"}, "Did you mean 'unet'"), ({"width": (8,)}, "Did you mean 'widths'"), ({"widths": ()}, "widths")],
)
def test_preset_mistakes_are_named(options, cause):
    with pytest.raises(InputError, match=cause):
        load_network(**options)
