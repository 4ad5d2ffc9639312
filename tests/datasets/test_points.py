"""Tables of points are read as their programs mean them, or refused with the cause."""

import numpy as np
import pytest
from scipy import ndimage
from znn.datasets.box import Box
from znn.datasets.points.drawing import heat_map
from znn.datasets.points.placing import open_points
from znn.datasets.points.width import measure_sigma
from znn.datasets.volume import open_volume
from znn.engine.errors import InputError

SHAPE = (9, 60, 80)
POINTS = np.random.default_rng(0).integers(0, SHAPE, (14, 3))
NOISE = np.random.default_rng(1).integers(0, 200, SHAPE).astype(np.uint8)
IMAGE = open_volume(NOISE, voxel_size="2,0.31,0.31um")


def rows(header, row, end="\n"):
    return header + end + "".join(row(n, *point) + end for n, point in enumerate(POINTS.tolist()))


def fiji(side, cell=str, between=","):
    def row(n, z, y, x):
        return between.join(map(cell, [n + 1, 0, NOISE[z, y, x], round(x * side, 3), round(y * side, 3), z + 1]))

    return rows(between.join([" ", "Area", "Mean", "X", "Y", "Slice"]), row, "\r\n")


def markers(channels=1):
    marker = "<Marker><MarkerX>{}</MarkerX><MarkerY>{}</MarkerY><MarkerZ>{}</MarkerZ></Marker>".format
    start = '<?xml version="1.0" encoding="UTF-8"?>\n<CellCounter_Marker_File><Marker_Type><Type>1</Type>'
    return rows(start, lambda n, z, y, x: marker(x, y, (z + 1) * channels)) + "</Marker_Type></CellCounter_Marker_File>"


def read(tmp_path, text, image=IMAGE, encoding="utf-8"):
    (path := tmp_path / "points.csv").write_bytes(text.encode(encoding))
    return open_points(path, image)


FORMS = {
    "Fiji": fiji(1),
    "Fiji, calibrated": fiji(0.31),
    "Fiji, summarised": fiji(0.31) + "Mean,0,1,2,3,4\n",
    "German Excel": "sep=;\n" + fiji(0.31, lambda cell: str(cell).replace(".", ","), ";") + ";;;;;\n",
    "calibrated, with no values": rows("X,Y,Slice", lambda n, z, y, x: f"{x * 0.31:.3f},{y * 0.31:.3f},{z + 1}"),
    "Cell Counter": markers(),
    "Cell Counter's table": rows("Type\tSlice\tX\tY\tX(µm)", lambda n, z, y, x: f"1\t{z + 1}\t{x}\t{y}\t{x * 0.31}"),
    "napari": rows("index,axis-0,axis-1,axis-2", lambda n, z, y, x: f"{n}.0,{z}.0,{y + 0.004},{x}"),
    "napari, one frame": rows("index,axis-0,axis-1,axis-2,axis-3", lambda n, z, y, x: f"{n},3,{z},{y},{x}"),
    "typed": rows("My cells\n\nx, y, z", lambda n, z, y, x: f"{x}, {y}, {z}"),
    "with units": rows("Z (µm),Y (µm),X (µm)", lambda n, z, y, x: f"{2 * z},{y * 0.31},{x * 0.31}"),
    "measured": rows("centroid_z_voxels,centroid_y_voxels,centroid_x_voxels", lambda n, z, y, x: f"{z},{y},{x}"),
}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_same_voxels(tmp_path, form, encoding):
    assert np.allclose(read(tmp_path, FORMS[form], encoding=encoding), POINTS, atol=0.01)


def test_cell_counter_counts_a_slice_for_each_channel(tmp_path):
    assert (read(tmp_path, markers(2), open_volume(np.stack([NOISE] * 2), "czyx")) == POINTS).all()


def test_the_image_tells_pixels_from_micrometres_of_nearly_their_size(tmp_path):
    spots = np.zeros(SHAPE, np.uint8)
    spots[*POINTS.T] = 200
    for side in 1, 0.8:
        text = rows("X,Y,Slice", lambda n, z, y, x: f"{(x + 0.2) * side},{(y + 0.2) * side},{z + 1}")  # noqa: B023
        assert np.allclose(read(tmp_path, text, open_volume(spots, voxel_size="1,0.8,0.8um")), POINTS, atol=0.3)
    with pytest.raises(InputError, match="may be in voxels or in µm"):
        read(tmp_path, text, open_volume(0 * spots, voxel_size="1,0.8,0.8um"))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("1,2,3\n4,5,6\n", "no header"),
        ("X,Y\n1,2\n", "which of the 9 sections"),
        ("X,Y,Slice\n1,2,0\n", "count from 1"),
        ("X,Y,Slice,Frame\n1,2,1,1\n1,2,1,2\n", "several time points"),
        ("z,y,x\n# A note\n#N/A,2,3\n", "Line 3 .* for z"),
        ("z,y,x\n1,2,\n", "Line 2 .* for x"),
        ("z,y,x\n1,2,5,3,5\n", "more cells"),
        ('z,y,x\n1,2,"1,234"\n', "plain number"),
        (rows("z,y,x", lambda n, z, y, x: f"{z},{y},{x}") + "9,1,1\n", "Line 16 .* outside"),
        (rows("z,y,x", lambda n, z, y, x: f"{z},{y * 5},{x * 5}"), "outside"),
        ("PK\x03\x04", "workbook"),
        ("<svg></svg>", "Cell Counter"),
    ],
)
def test_a_doubtful_table_is_refused_with_the_cause(tmp_path, text, cause):
    with pytest.raises(InputError, match=cause):
        read(tmp_path, text)


def test_micrometres_are_not_taken_for_pixels_if_the_image_has_lost_its_scale(tmp_path):
    with pytest.raises(InputError, match="unit of length"):
        read(tmp_path, fiji(0.31), open_volume(NOISE))


def test_a_heat_map_is_a_gaussian_of_the_distance_to_the_nearest_point():
    sigma, is_far = (0.8, 2, 2), np.ones(SHAPE, bool)
    is_far[*POINTS.T] = False
    distance = ndimage.distance_transform_edt(is_far, np.divide(1, sigma))
    volume, box = heat_map(POINTS, sigma, "", IMAGE), Box((2, 7, 30), (8, 41, 77))
    assert np.allclose(volume.read()[0], np.exp(-(distance**2) / 2), atol=0.012)
    assert ((volume.read()[0] < 1) == is_far).all()
    assert (volume.read(box) == volume.read()[:, *box.slices]).all()


@pytest.mark.parametrize(("radius", "thickness", "sign"), [(4, 1, 1), (12, 3, -1)])
def test_sigma_is_half_the_radius_of_bright_or_dark_objects(radius, thickness, sign):
    points, is_far = np.array([[8, 40, 40], [8, 40, 110], [10, 100, 70]]), np.ones((20, 140, 150), bool)
    is_far[*points.T] = False
    image = sign * (ndimage.distance_transform_edt(is_far, (thickness, 1, 1)) <= radius).astype(np.float32)
    sigma = measure_sigma([(open_volume(ndimage.gaussian_filter(image, (0.5, 1, 1))), points)])
    assert np.allclose(sigma, np.divide(radius / 2, (thickness, 1, 1)), rtol=0.3)
