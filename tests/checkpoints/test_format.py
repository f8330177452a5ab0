"""Names and markers."""

import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from prefect_gpusafe.checkpoints.format import (
    MARKER_NAME,
    File,
    Marker,
    RankSave,
    checkpoint_name,
    decode,
    encode,
    key_folder,
)

VALUES = st.floats() | st.integers() | st.text()


@given(st.dictionaries(st.text(), VALUES, max_size=4), st.integers(0, 2**40), st.none() | st.integers(0, 2**32 - 1))
def test_a_marker_is_read_as_it_was_written(metrics, size, crc32):
    marker = Marker(RankSave("/call/name", 7, 1, 2, 3, 4, metrics), 1.5, {"a/b": File(size, crc32)})
    assert repr(decode(encode(marker), "/call/name")) == repr(marker)


@pytest.mark.parametrize("name", ["/etc/passwd", "../other", "a/../../other", "a//b", ""])
def test_a_marker_cannot_name_a_file_outside_its_checkpoint(name):
    marker = Marker(RankSave("/call/name", 7, 0, 1, 3, 4, {}), 1.5, {name: File(1, 1)})
    with pytest.raises(ValueError, match="outside"):
        decode(encode(marker), "/call/name")


@pytest.mark.parametrize(
    ("sharded", "repeat", "suffix"), [(False, 1, ""), (True, 1, "-sharded"), (False, 2, "-2"), (True, 3, "-sharded-3")]
)
def test_checkpoint_names_are_the_documented_ones(sharded, repeat, suffix):
    name = checkpoint_name(100, "0123456789ab", sharded, repeat)
    assert name == f"00000100-0123456789ab{suffix}"
    assert MARKER_NAME.fullmatch(f"{name}.rank-3.json")[1] == name


@given(st.lists(st.text("./%2Eaé ", min_size=1, max_size=5).filter(str.strip), unique=True, max_size=9))
def test_each_key_gets_one_folder_of_its_own(keys):
    folders = {os.path.normpath(key_folder(key)) for key in keys}
    assert len(folders) == len({key.strip() for key in keys})
    assert all(os.path.dirname(folder) == "keys" for folder in folders)
