import numpy as np
from PIL import Image
from znn.engine import show

FRAMES = np.random.default_rng(0).integers(0, 255, (11, 8, 9), np.uint8)


def test_a_pattern_gets_a_picture_of_each_frame_or_file(tmp_path):
    show(FRAMES, out=tmp_path / "movie/t*.png", axes="tyx", pixels=200)
    assert sorted(path.stem for path in (tmp_path / "movie").iterdir()) == [f"t{frame:02}" for frame in range(11)]
    for name, picture in zip(("gut", "skin"), FRAMES, strict=False):
        np.save(tmp_path / f"raw_{name}.npy", picture)
    show(tmp_path / "raw_*.npy", out=tmp_path / "*.png", pixels=200)
    for name, picture in zip(("gut", "skin"), FRAMES, strict=False):
        with Image.open(tmp_path / f"{name}.png") as saved:
            section = (10, 10, 150, 150)
            assert saved.crop(section).tobytes() == show(picture, pixels=200).crop(section).tobytes()
