"""A zip or a folder from elsewhere cannot fill the memory, or lead out of itself."""

import struct
import tracemalloc
import zipfile

import pytest
from znn.engine.errors import InputError
from znn.engine.networks.formats import archive
from znn.engine.networks.formats.archive import inside, open_archive


def packed(path, members, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(path, "w", method) as file:
        for name, content in members.items():
            file.writestr(name, content)
    return path


def read(path, name="a", *limit):
    with open_archive(path) as opened:
        return opened.read(name, *limit)


def declare(path, size):
    """Change the unpacked size that the table of contents gives for the last member."""
    content = bytearray(path.read_bytes())
    struct.pack_into("<I", content, content.rindex(b"PK\1\2") + 24, size)
    path.write_bytes(content)
    return path


def test_members_are_read_within_their_limit(tmp_path):
    path = packed(tmp_path / "a.zip", {"a": b"text", "folder/b..c": bytes(1 << 20)})
    assert read(path) == b"text" and read(path, "folder/b..c") == bytes(1 << 20)
    with pytest.raises(InputError, match="over the limit of 3 bytes"):
        read(path, "a", 3)
    with pytest.raises(InputError, match="lacks its part 'c'"):
        read(path, "c")


def test_a_bomb_is_refused_before_it_is_unpacked(tmp_path):
    with pytest.raises(InputError, match="zip bomb"):
        read(declare(packed(tmp_path / "a.zip", {"a": bytes(1000)}), 4_000_000_000))


@pytest.mark.parametrize("declared", [10, 30 << 20])
def test_a_member_that_lies_about_its_size_is_refused(tmp_path, declared):
    path = declare(packed(tmp_path / "a.zip", {"a": bytes(10 << 20)}), declared)
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match="Cannot read"):
            read(path)
        assert tracemalloc.get_traced_memory()[1] < (1 << 20) + 2 * declared
    finally:
        tracemalloc.stop()


def test_other_methods_and_long_tables_are_refused(tmp_path, monkeypatch):
    with pytest.raises(InputError, match="unusual method"):
        read(packed(tmp_path / "a.zip", {"a": b""}, zipfile.ZIP_BZIP2))
    monkeypatch.setattr(archive, "MAX_DIRECTORY_BYTES", 100_000)
    with pytest.raises(InputError, match="list of files is over the limit"):
        read(packed(tmp_path / "a.zip", {f"{number:01000}": b"" for number in range(100)}))


@pytest.mark.parametrize("name", ["../a", "b/../../a", "/a", "C:/a", "..\\a", "\\\\server\\share\\a", "b/D:a", "b/\\a"])
def test_a_name_that_leads_outside_is_refused(tmp_path, name):
    with pytest.raises(InputError, match="leads out"):
        read(packed(tmp_path / "a.zip", {"a": b"", name: b""}))
    with pytest.raises(InputError, match="leads out"):
        inside(tmp_path, name)


def test_a_link_may_lead_only_into_the_folder_or_a_download_cache(tmp_path):
    folder = tmp_path / "snapshots" / "revision"
    for name, target in {"own": folder / "a", "cached": tmp_path / "blobs" / "a", "other": tmp_path / "a"}.items():
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_text(name)
        (folder / name).symlink_to(target)
    assert [inside(folder, name).read_text() for name in ("own", "cached")] == ["own", "cached"]
    with pytest.raises(InputError, match="is a link that leads out"):
        inside(folder, "other")


def test_damage_at_any_byte_is_refused_or_harmless(tmp_path):
    path = packed(tmp_path / "a.zip", {"a": b"some text " * 5})
    whole = path.read_bytes()
    for place in range(len(whole)):
        for content in whole[:place], whole[:place] + bytes([whole[place] ^ 0xFF]) + whole[place + 1 :]:
            path.write_bytes(content)
            try:
                assert read(path) == b"some text " * 5
            except InputError as error:
                assert str(path) in str(error)
