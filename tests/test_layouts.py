import itertools
import shutil
from collections import Counter

import pytest
from helpers import load_test_dataset, write_csv, write_noise

from trainer.utils.errors import EvenhandError

GROUPS = list(itertools.product((0, 1), repeat=2))


def get_rows_by_name(dataset):
    """Map each file name in `dataset` to (class, *bias values, split)."""
    return {
        path.name: (
            dataset.target.values[label],
            *(bias.values[index] for bias, index in zip(dataset.biases, biases, strict=True)),
            split,
        )
        for path, label, biases, split in zip(
            dataset.paths, dataset.labels, dataset.bias_labels, dataset.splits, strict=True
        )
    }


@pytest.mark.parametrize("zipped", [False, True])
def test_class_directories(tmp_path, zipped):
    root = tmp_path / "outer" / "pets"
    for index in range(20):
        write_noise(
            root / ("cat", "None")[index % 2] / f"{index}.{'png' if index else 'dat'}", index
        )
    for hidden_name in ("__MACOSX/cat/._0.png", "cat/.hidden.png", ".git/x.png", "cat/Thumbs.db"):
        write_noise(root / hidden_name, 99)
    (root / "cat" / "notes.txt").write_text("words")
    source = shutil.make_archive(tmp_path / "pets", "zip", root.parent) if zipped else root
    dataset = load_test_dataset(source)
    assert {name: row[0] for name, row in get_rows_by_name(dataset).items()} == {
        f"{index}.{'png' if index else 'dat'}": ("cat", "None")[index % 2] for index in range(20)
    }
    assert (dataset.name, dataset.skipped) == ("pets", [("cat/notes.txt", "Not an image.")])


def test_split_directories_above_class_directories(tmp_path):
    for index, (split, label) in enumerate(itertools.product(("Train", "valid", "test"), "01")):
        write_noise(tmp_path / split / label / f"{index}.png", index)
    rows = get_rows_by_name(load_test_dataset(tmp_path))
    assert [rows[f"{index}.png"] for index in (0, 3, 5)] == [
        ("0", "train"),
        ("1", "val"),
        ("1", "test"),
    ]


def test_single_class_directory_raises(tmp_path):
    for index in range(6):
        write_noise(tmp_path / "cat" / f"{index}.png", index)
    with pytest.raises(EvenhandError, match="same class, 'cat'"):
        load_test_dataset(tmp_path)


@pytest.mark.parametrize("kaggle", [False, True])
def test_celeba(tmp_path, kaggle):
    signs = list(itertools.product((-1, 1), repeat=3)) * 3
    names = [f"{index:06}.jpg" for index in range(24)]
    image_directory = tmp_path / "img_align_celeba"
    if kaggle:
        image_directory /= "img_align_celeba"
    for index, name in enumerate(names):
        write_noise(image_directory / name, index)
    attributes = [(name, *values) for name, values in zip(names, signs, strict=True)]
    splits = [(name, index // 8) for index, name in enumerate(names)]
    if kaggle:
        write_csv(
            tmp_path / "list_attr_celeba.csv",
            [("image_id", "Male", "Smiling", "Young"), *attributes],
        )
        write_csv(tmp_path / "list_eval_partition.csv", [("image_id", "partition"), *splits])
    else:
        lines = "".join(f"{n} {a:2} {b:2} {c:2}\r\n" for n, a, b, c in attributes)
        (tmp_path / "list_attr_celeba.txt").write_text(f"24\r\nMale Smiling Young \r\n{lines}")
        (tmp_path / "list_eval_partition.txt").write_text("".join(f"{n} {s}\n" for n, s in splits))
    dataset = load_test_dataset(tmp_path)
    assert (dataset.framing, dataset.target.names) == ("face", ("Not smiling", "Smiling"))
    assert get_rows_by_name(dataset)["000011.jpg"] == ("1", "0", "1", "val")
    assert [bias.name for bias in load_test_dataset(tmp_path, target="young").biases] == ["Male"]


def test_urbancars_excludes_masks_and_backgrounds(tmp_path):
    variants = {"train": "0.95", "val": "0.5", "test": "0.5"}
    for index, (split, *values) in enumerate(
        itertools.product(variants, *[("urban", "country")] * 3)
    ):
        directory = tmp_path / "bg-{0}_co_occur_obj-{0}".format(variants[split]) / split
        directory /= "obj-{}_bg-{}_co_occur_obj-{}".format(*values)
        write_noise(directory / f"{index:03}.jpg", index)
        write_noise(directory / f"{index:03}_mask.png", 100 + index)
        write_noise(directory / f"{index:03}_bg_only.png", 200 + index)
    rows = get_rows_by_name(load_test_dataset(tmp_path))
    assert (len(rows), rows["017.jpg"]) == (24, ("urban", "urban", "country", "test"))


def test_utkface_skips_a_malformed_name(tmp_path):
    for index in range(30):
        write_noise(
            tmp_path / f"{20 + 2 * index}_{index % 2}_3_201701101551397{index:02}.jpg.chip.jpg",
            index,
        )
    write_noise(tmp_path / "39_1_20170116174525125.jpg.chip.jpg", 99)
    dataset = load_test_dataset(tmp_path)
    row = get_rows_by_name(dataset)["42_1_3_20170110155139711.jpg.chip.jpg"]
    assert row[:2] == ("35 to under 55", "1")
    assert dataset.biases[0].names == ("Male", "Female")
    assert [entry.origin for entry in dataset.skipped] == ["39_1_20170116174525125.jpg.chip.jpg"]


def test_bffhq_reads_a_single_variant(tmp_path):
    directory_names = ("0.5pct", "5pct", "valid", "test")
    for index, (name, (label, bias)) in enumerate(itertools.product(directory_names, GROUPS)):
        subdirectory = (
            f"{'align' if label == bias else 'conflict'}/{label}" if "pct" in name else ""
        )
        write_noise(tmp_path / name / subdirectory / f"{index}_{label}_{bias}.png", index)
    for source, file_name in ((tmp_path, "1_0_1.png"), (tmp_path / "5pct", "5_0_1.png")):
        rows = get_rows_by_name(load_test_dataset(source))
        assert rows[file_name] == ("0", "1", "train")
        assert Counter(row[-1] for row in rows.values()) == {"train": 4, "val": 4, "test": 4}


def test_waterbirds(tmp_path):
    rows = [("img_id", "img_filename", "y", "split", "place", "place_filename")]
    for index, (split, (label, background)) in enumerate(itertools.product(range(3), GROUPS)):
        write_noise(tmp_path / "001.Gull" / f"{index}.jpg", index)
        rows.append(
            (index, f"001.Gull/{index}.jpg", label, split, background, f"/o/ocean/{index}.jpg")
        )
    write_csv(tmp_path / "metadata.csv", rows)
    dataset = load_test_dataset(tmp_path)
    assert get_rows_by_name(dataset)["10.jpg"] == ("1", "0", "test")
    assert dataset.target.names == ("Landbird", "Waterbird")
