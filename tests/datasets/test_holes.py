import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage
from znn.datasets.box import Box
from znn.datasets.holes import filled
from znn.datasets.volume import open_volume


@given(st.tuples(*[st.integers(1, 14)] * 3), st.tuples(*[st.integers(2, 9)] * 3), st.sampled_from([0, 0.6, 0.75, 1]))
def test_holes_are_filled_as_in_the_whole_mask(shape, block, share):
    mask = np.random.default_rng(shape).random(shape) < share
    result, expected = filled(open_volume(mask), block), ndimage.binary_fill_holes(mask)
    for box in Box.of(shape).blocks((5, 7, 6)):
        np.testing.assert_array_equal(result.read(box)[0], expected[box.slices])


def test_a_tunnel_through_many_blocks_opens_a_cavity():
    mask = np.ones((9, 9, 9), bool)
    mask[2:7, 2:7, 2:7] = False
    assert filled(open_volume(mask), (2, 2, 2)).read().all()
    mask[4, 4, 7:] = False
    np.testing.assert_array_equal(filled(open_volume(mask), (2, 2, 2)).read()[0], mask)
