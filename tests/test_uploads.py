"""Combining the files of one upload into a data set."""

import io
import zipfile

import pytest
from helpers import load_test_dataset, write_noise

from trainer.data.sources import uploads
from trainer.utils.errors import EvenhandError
from trainer.utils.progress import Progress


@pytest.fixture
def make_zip(tmp_path, home):
    seeds = iter(range(1000))

    def build_zip(pattern):
        content = io.BytesIO()
        with zipfile.ZipFile(content, "w") as archive:
            for index in range(12):
                name = pattern.format(index=index, label=("cat", "dog")[index % 2])
                archive.write(write_noise(tmp_path / "noise.png", next(seeds)), name)
        return content

    return build_zip


@pytest.mark.parametrize(
    ("patterns", "classes"),
    [
        (["{index}.png", "{index}.png"], ("a", "b")),
        (["images/{index}.png", "images/{index}.png"], ("a", "b")),
        (["cat/{index}.png", "dog/{index}.png"], ("cat", "dog")),
        (["{label}/{index}.png", "{label}/1{index}0.png"], ("cat", "dog")),
        (["{label}.{index}.png", "{label}.1{index}0.png"], ("cat", "dog")),
    ],
)
def test_unlabelled_zip_becomes_a_class(patterns, classes, make_zip):
    zips = [("a.zip", make_zip(patterns[0])), ("b.zip", make_zip(patterns[1]))]
    dataset = load_test_dataset(uploads.save_upload(zips))
    assert (dataset.target.values, len(dataset)) == (classes, 24)


def test_zips_with_a_table_are_merged(make_zip):
    table = "path,label\n" + "".join(
        f"{z}{index}.png,{index % 2}\n" for z in "ab" for index in range(12)
    )
    zips = [(f"{name}.zip", make_zip(name + "{index}.png")) for name in "ab"]
    directory = uploads.save_upload([*zips, ("labels.csv", io.BytesIO(table.encode()))])
    assert (directory / "b3.png").exists()
    assert len(load_test_dataset(directory)) == 24


def test_duplicate_name_across_zips_raises(make_zip, home):
    with pytest.raises(EvenhandError, match="twice"):
        uploads.save_upload(
            [(name, make_zip("{label}/{index}.png")) for name in ("a.zip", "b.zip")]
        )
    assert not list((home / "uploads").iterdir())


def test_selected_dot_directory_is_kept_and_hidden_images_are_reported(home):
    notes = []
    progress = Progress()
    progress.log_info = notes.append
    names = (".pets/cat/a.png", ".pets/cat/.b.png", ".pets/cat/._a.png", ".DS_Store")
    directory = uploads.save_upload([(name, io.BytesIO(b"x")) for name in names], progress)
    assert list(directory.rglob("*.*")) == [directory / "pets/cat/a.png"]
    assert notes == ["Hidden images were left out: 'pets/cat/.b.png'."]
