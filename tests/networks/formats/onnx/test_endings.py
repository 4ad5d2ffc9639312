"""Files that end in labels, and files of which only some outputs are wanted."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from networks.formats.onnx.graphs import Graph, assert_agree, image, raw_outputs
from onnx import TensorProto, numpy_helper
from reference_networks import evaluate
from znn.engine import InputError, export, load_model, predict

X = image(1, 2, 8, 12)


@pytest.mark.parametrize(
    ("channels", "ending"),
    [
        (3, lambda g, y: g.ArgMax(y, axis=1, keepdims=0)),
        (3, lambda g, y: g.Cast(g.ArgMax(g.Softmax(y, axis=1), axis=-3), to=TensorProto.UINT8)),
        (3, lambda g, y: g.ArgMax(g.Transpose(y, perm=[0, 2, 3, 1]), axis=-1)),
        (1, lambda g, y: g.Cast(g.Greater(g.Sigmoid(y), 0.6), to=TensorProto.FLOAT)),
        (3, lambda g, y: g.Greater(y, g.Constant(value=numpy_helper.from_array(np.float32(0.2))))),
    ],
)
def test_a_file_that_ends_in_labels_gives_them(tmp_path, channels, ending):
    g = Graph(*X.shape)
    scores = g.conv("x", 2, channels, (3, 3), same=True)
    path = g.save(tmp_path / "net.onnx", labels := ending(g, scores))
    (expected,) = raw_outputs(g.save(tmp_path / "cast.onnx", g.Cast(labels, to=TensorProto.FLOAT)), X)
    assert expected.std() > 0.3
    result = predict(path, X[0, :, None], normalize="none", axes="czyx", threads=1)
    np.testing.assert_array_equal(result.squeeze(), expected.squeeze())


@pytest.mark.parametrize(
    ("settings", "words"), [({"axis": 2}, "not over several channels"), ({"axis": 1, "select_last_index": 1}, "ArgMax")]
)
def test_another_argmax_is_refused(tmp_path, settings, words):
    g = Graph(*X.shape)
    with pytest.raises(InputError, match=words):
        load_model(g.save(tmp_path / "net.onnx", g.ArgMax(g.conv("x", 2, 3, (1, 1)), **settings)))


def test_outputs_are_chosen_in_any_order_and_the_rest_are_not_read(tmp_path):
    g = Graph(*X.shape)
    first, second = (g.conv("x", 2, channels, (3, 3), same=True) for channels in (3, 1))
    path = g.save(tmp_path / "net.onnx", first, g.Sin(first), second, g.pool(first, 2, 2))
    expected = raw_outputs(path, X)
    for outputs in [2, 0], [3]:
        result = evaluate(load_model(path, outputs=outputs).network, X[:, :, None])[:, :, 0]
        assert_agree(result, np.concatenate([expected[i] for i in outputs], 1))
    for outputs, words in (None, "lacks: Sin"), (4, "It has 4 outputs: 0 "), ("0,0", "once"), ("0,3", "one size"):
        with pytest.raises(InputError, match=words):
            load_model(path, outputs=outputs)


def test_the_scores_before_an_argmax_can_be_had_as_probabilities(tmp_path):
    g = Graph(*X.shape)
    scores = g.conv("x", 2, 3, (3, 3), same=True)
    path = g.save(tmp_path / "net.onnx", g.ArgMax(scores, axis=1))
    result = predict(path, X[0, :, None], normalize="none", labels=False, output_function="softmax", threads=1)
    assert_agree(result[:, 0], raw_outputs(g.save(tmp_path / "soft.onnx", g.Softmax(scores, axis=1)), X)[0][0])


def test_labels_are_taken_of_one_output_and_never_across_several(tmp_path, caplog):
    g = Graph(*X.shape)
    path = g.save(tmp_path / "net.onnx", *(g.conv("x", 2, channels, (3, 3), same=True) for channels in (1, 3)))
    labels = partial(predict, path, X[0, :, None], normalize="none", labels=True, threads=1)
    with pytest.raises(InputError, match="Give --outputs"):
        labels()
    np.testing.assert_array_equal(labels(outputs=1), raw_outputs(path, X)[1].argmax(1))
    assert "background" not in caplog.text
    labels(outputs=1, output_function="sigmoid")
    assert "none is the background" in caplog.text


def test_outputs_are_not_chosen_where_the_models_settings_span_them(tmp_path):
    g = Graph(*X.shape)
    model = load_model(g.save(tmp_path / "net.onnx", *(g.conv("x", 2, 1, (1, 1)) for _ in "ab")))
    model.save(tmp_path / "model.h5")
    export(replace(model, task="classes"), tmp_path / "classes.onnx")
    for name in "model.h5", "classes.onnx":
        with pytest.raises(InputError, match="--outputs"):
            load_model(tmp_path / name, outputs=1)
