"""A `.pth` file gives tensors and plain data, and runs nothing."""

import pickle
from collections import OrderedDict
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from nnunet_folders import Opcodes, pickled, save_pth, tensor
from znn.engine.errors import InputError
from znn.engine.networks.formats import pth
from znn.engine.networks.formats.pth import open_pth

PLAIN = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(st.text(), inner),
)


def loaded(folder, value):
    with open_pth(save_pth(folder / "a.pth", value)) as stored:
        return stored


@given(PLAIN, st.sampled_from([2, 4]))
@example(OrderedDict(a=[[1]] * 2), 2)
@example(OrderedDict(a=[[1]] * 2), 4)
def test_plain_data_is_read_as_python_reads_it(tmp_path_factory, value, protocol):
    assert loaded(tmp_path_factory.getbasetemp(), Opcodes(pickle.dumps(value, protocol)[:-1])) == value


def test_tensors_keep_their_type_strides_and_offset(tmp_path):
    arrays = {kind: np.arange(24).reshape(2, 3, 4).astype(kind) for kind in ("float32", "float16", "int64")}
    more = {"view": tensor("0", (2,), (4,), offset=2), "score": np.float64(1), "scores": [np.ones(2)]}
    with open_pth(save_pth(tmp_path / "a.pth", arrays | more)) as stored:
        for kind, array in arrays.items():
            np.testing.assert_array_equal(stored[kind].read(), array, strict=True)
        assert stored["view"].read().tolist() == [4, 1]
        assert (stored["score"], stored["scores"]) == (None, [None])


@pytest.mark.parametrize(
    "shape, strides, offset", [((5,), (1,), 0), ((2,), (1,), 3), ((1 << 30,), (0,), 0), ((2,), (-1,), 0)]
)
def test_a_tensor_cannot_reach_past_its_storage(tmp_path, shape, strides, offset):
    value = np.zeros(4, np.float32), tensor("0", shape, strides, offset=offset)
    with pytest.raises(InputError, match="again"), open_pth(save_pth(tmp_path / "a.pth", value)) as stored:
        stored[1].read()


@pytest.mark.parametrize(
    "call, named",
    [
        (b"cos\nmkdir\n(%stR", "os.mkdir"),
        (b"\x8c\x02os\x8c\x05mkdir\x93(%stR", "os.mkdir"),
        (b"(%sios\nmkdir\n", "INST"),
        (b"ctorch.storage\n_load_from_bytes\n(%stR", "_load_from_bytes"),
    ],
)
def test_code_is_refused_by_name(tmp_path, call, named):
    with pytest.raises(InputError, match=named):
        loaded(tmp_path, Opcodes(call % pickled(str(tmp_path / "made"), [])))
    assert not (tmp_path / "made").exists()


def test_what_would_exhaust_pythons_own_unpickler_is_harmless(tmp_path, monkeypatch):
    assert loaded(tmp_path, Opcodes(b"K\x01r\xff\xff\xff\x7f")) == 1  # A memo of two thousand million entries.
    assert loaded(tmp_path, Opcodes(b"})" + b"q\x00h\x00\x86" * 200 + b"Ns")) == {}  # A key of 2 ** 200 tuples.
    with pytest.raises(InputError, match="damaged"):
        loaded(tmp_path, Opcodes(b"X\xff\xff\xff\x7f"))  # Text of 2 GB.
    monkeypatch.setattr(pth, "MAX_OPCODES", 100)
    with pytest.raises(InputError, match="over the limit of 100 opcodes"):
        loaded(tmp_path, Opcodes(b"N" * 100))


def test_a_garbled_pickle_raises_nothing_else(tmp_path):
    whole, rng = pickled({"a": [1, (2.0, "b")], "t": np.zeros(2, np.float32)}, []), np.random.default_rng(0)
    for place, byte in zip(
        rng.integers(len(whole), size=400), rng.choice(list(b"()R]}aesuQbt\x85\x93N"), 400), strict=True
    ):
        with suppress(InputError):
            loaded(tmp_path, Opcodes(whole[:place] + bytes([byte]) + whole[place + 1 :]))
