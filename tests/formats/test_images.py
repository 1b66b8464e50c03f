import shutil
import tarfile

import numpy as np
import pytest
from PIL import Image
from support.datafiles import save

from tidnorm._core.errors import InputError
from tidnorm.experiments.readers import read_dataset
from tidnorm.formats import read_pictures

CHANNELS = {"red": 0, "grün": 1}


@pytest.fixture
def folder(tmp_path):
    for split in ("train", "test"):
        for label, channel in CHANNELS.items():
            (parent := tmp_path / "set" / split / label).mkdir(parents=True)
            for n in range(4):
                color = tuple(200 + n if index == channel else 0 for index in range(3))
                Image.new("RGB", (40 + n, 20), color).save(parent / f"{n}.{['png', 'JPG', 'bmp', 'webp'][n]}")
    save(tmp_path / "set/train/red/._0.png", "a resource fork")
    save(tmp_path / "set/train/red/notes.txt", "hello")
    return tmp_path / "set"


def pack(folder, target, mode="w"):
    with tarfile.open(target, mode) as archive:
        archive.add(folder, f"./{folder.name}")
    return target


@pytest.mark.parametrize("form", ["folders", "one tar", "two tars"])
def test_pictures_keep_their_class_and_split(folder, tmp_path, form):
    path = pack(folder, tmp_path / "all.tgz", "w:gz") if form == "one tar" else folder
    for split in ("train", "test") if form == "two tars" else ():
        pack(folder / split, folder / f"{split}.tar.gz", "w:gz")
        shutil.rmtree(folder / split)
    found = read_dataset(path, image_size=8)
    assert (found.task, len(found.train), len(found.valid), len(found.test)) == ("image", 6, 2, 8)
    for pixels, label in found.train + found.valid + found.test:
        assert (pixels.shape, pixels.dtype) == ((8, 8, 3), np.uint8)
        assert pixels.mean((0, 1)).argmax() == CHANNELS[label]
    assert "notes.txt" in found.notes[0]


def test_class_folders_alone_are_split(folder):
    found = read_dataset(folder / "test")
    assert (found.labels, len(found.train), len(found.test)) == (["grün", "red"], 4, 2)


def test_pictures_are_read_as_a_viewer_shows_them(tmp_path):
    Image.new("RGBA", (4, 4), (0, 0, 0, 0)).save(tmp_path / "clear.png")
    Image.fromarray(np.full((4, 4), 128 * 256, np.uint16)).save(tmp_path / "deep.png")
    exif = Image.Exif()
    exif[0x0112] = 3  # Upside down.
    Image.fromarray(np.arange(16, dtype=np.uint8).reshape(4, 4)).save(tmp_path / "turned.png", exif=exif)
    corners = {name: pixels[0, 0].tolist() for name, pixels in read_pictures(tmp_path, 4)}
    assert corners == {"clear.png": [255] * 3, "deep.png": [128] * 3, "turned.png": [15] * 3}


@pytest.mark.parametrize(("name", "mode"), [("a.tar", "w"), ("a.tar.gz", "w:gz")])
def test_a_cut_archive_is_refused(folder, tmp_path, name, mode):
    path = pack(folder, tmp_path / name, mode)
    whole = path.read_bytes()
    for size in (0, 100, len(whole) // 2 + 1):
        path.write_bytes(whole[:size])
        with pytest.raises(InputError, match="not a whole"):
            read_dataset(path)


def test_a_broken_or_stray_picture_is_named(folder):
    shutil.copy(folder / "test/red/0.png", folder / "test/stray.png")
    with pytest.raises(InputError, match=r"stray\.png is in no class folder"):
        read_dataset(folder)
    save(folder / "train/red/9.jpg", "<html>")
    with pytest.raises(InputError, match=r"9\.jpg as a picture"):
        read_dataset(folder)
