"""Class directories, split directories, masks and archives."""

import errno
import itertools
import os
import shutil
import tarfile
from collections import Counter
from pathlib import Path

import pytest
from helpers import load_test_dataset, write_csv, write_noise
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import trainer
from trainer.data.layouts.class_directories import label_directories
from trainer.data.sources.discovery import read_source
from trainer.utils.errors import EvenhandError


def write_tree(root, patterns, count=2):
    """Write `count` images per item of `patterns`: a directory, or a path with {} as the index."""
    for seed, (pattern, index) in enumerate(itertools.product(patterns.split(), range(count))):
        write_noise(root / (pattern if "{" in pattern else pattern + "/{}.png").format(index), seed)
    return root


def count_images(root):
    """Return the image counts under `root`, keyed by "split/class" or by "class"."""
    source = read_source(str(root))
    splits = source.get_cells("split") if "split" in source.columns else [""] * len(source.rows)
    pairs = zip(splits, source.get_cells(source.target), strict=True)
    return dict(Counter(f"{split}/{label}".lstrip("/") for split, label in pairs))


BOTH_SPLITS = "train/a train/b test/a test/b"
EXPECTED_BY_TREE = {
    "seg_train/seg_train/a seg_train/seg_train/b seg_test/seg_test/a seg_test/seg_test/b "
    "seg_pred/seg_pred": BOTH_SPLITS,
    "TrainSet/a TrainSet/b testdata/a testdata/b": BOTH_SPLITS,
    "x/y/1-training/images/a x/y/1-training/images/b x/y/2-holdout/a x/y/2-holdout/b": BOTH_SPLITS,
    "a/train b/train a/test b/test": BOTH_SPLITS,
    "a_train b_train a_test b_test": BOTH_SPLITS,
    "train/a train/b test/a test/b samples copy/train/a copy/test/a": BOTH_SPLITS,
    "train/a_{}.jpg train/b_{}.jpg test/a_{}.jpg test/b_{}.jpg": BOTH_SPLITS,
    "train/cat.{}.jpg train/dog.{}.jpg test1": "train/cat train/dog",
    "train/a train/b eval/a test/b": "train/a train/b val/a test/b",
    "train/train train/bus test/train": "train/train train/bus test/train",
    "train/bus train/train ship/train bus/train bus/test": None,
    "bus/train bus/test train/train train/test": "train/bus test/bus train/train test/train",
    "bus ship train": "bus ship train",
    "control test": "control test",
    "bus/images train/images": "bus train",
    "bus/red train/steam": "bus train",
    "freight_train steam_train": "freight_train steam_train",
    "test_tube train_station": "test_tube train_station",
    "0 1 2": "0 1 2",
    "photos drawings": "photos drawings",
    "a b unknown unlabeled": "a b unknown",
    "train/a train/b test": "train/a train/b",
    "train/a train/b test/test": "train/a train/b",
    "train/a train/b test/0": "train/a train/b",
    "train/a train/b test/a test/unknown": "train/a train/b test/a",
    "train/a train/b predict/all": "train/a train/b",
    "a/images a/masks b/images b/masks": "a b",
    "images/a images/b masks/a masks/b": "a b",
    "a a/Masks b": "a b",
    "a a/{}_mask.png a/{}_mask_1.png b b/{}_segmentation.png": "a b",
    "a/img_{}.jpg a/mask_{}.png b": "a b",
    "mask no_mask": "mask no_mask",
    "face face_mask": "face face_mask",
    "with_mask without_mask": "with_mask without_mask",
}


@pytest.mark.parametrize(("patterns", "expected"), EXPECTED_BY_TREE.items())
def test_classes_and_splits_are_inferred_from_the_tree(patterns, expected, tmp_path):
    write_tree(tmp_path, patterns)
    if expected is None:
        with pytest.raises(EvenhandError, match="'train' could be a split or a class"):
            count_images(tmp_path)
    else:
        assert count_images(tmp_path) == dict.fromkeys(expected.split(), 2)


@pytest.mark.parametrize("patterns", ["train test", "images", "IMG_{}.jpg DSC_{}.jpg"])
def test_unlabelled_images_raise(patterns, tmp_path):
    with pytest.raises(EvenhandError, match="No labelled images"):
        count_images(write_tree(tmp_path, patterns))


@pytest.mark.parametrize("patterns", ["a b a_mask", "a/scans b/scans a/lung_masks"])
def test_ambiguous_masks_are_detected_by_their_pixels(patterns, tmp_path):
    write_tree(tmp_path, patterns)
    for path in (tmp_path / patterns.split()[-1]).iterdir():
        Image.new("1", (8, 8)).save(path)
    assert count_images(tmp_path) == {"a": 2, "b": 2}


SPELLINGS = {
    "train": ["train", "Training", "TRAIN"],
    "val": ["val", "Valid", "validation", "dev"],
    "test": ["test", "Testing"],
}


@given(
    classes=st.sets(st.sampled_from(["oak", "Elm", "0", "1", "train", "test", "猫"]), min_size=2),
    spellings=st.fixed_dictionaries({s: st.sampled_from(words) for s, words in SPELLINGS.items()}),
    splits=st.sampled_from([("train", "test"), ("train", "val"), tuple(SPELLINGS)]),
    template=st.sampled_from(["{}", "seg_{}", "{}_images", "{} set", "v2-{}-224"]),
    prefix=st.lists(st.sampled_from(["archive", "data", "My trees"]), max_size=2),
    infix=st.sampled_from([(), ("images",), ("{}",)]),
    suffix=st.sampled_from([(), ("batch 1",)]),
)
def test_splits_are_detected_in_any_spelling_and_nesting(
    classes, spellings, splits, template, prefix, infix, suffix
):
    expected = {}
    for split, label in itertools.product(splits, classes):
        split_directory = template.format(spellings[split])
        expected[
            *prefix,
            split_directory,
            *(component.format(split_directory) for component in infix),
            label,
            *suffix,
        ] = label, split
    assert label_directories(expected.keys()) == expected


def test_only_sibling_directories_are_case_sensitive(tmp_path):
    letters = load_test_dataset(write_tree(tmp_path / "letters", "A a B", 6))
    labels = [letters.target.values[index] for index in letters.labels]
    assert labels == [path.parent.name for path in letters.paths]
    assert set(labels) == {*"AaB"}
    pets = load_test_dataset(
        write_tree(tmp_path / "pets", "train/Cat train/Dog test/cat test/dog", 6)
    )
    assert [value.lower() for value in pets.target.values] == ["cat", "dog"]


def test_unrelated_tables_do_not_override_class_directories(tmp_path):
    write_tree(tmp_path, "a/a{}.png b/b{}.png")
    write_csv(tmp_path / "stats.csv", [("class", "count"), ("a", 2), ("b", 2)])
    write_csv(tmp_path / "credits.csv", [("file", "author"), ("a0.png", "Ann"), ("b1.png", "Bo")])
    write_csv(tmp_path / "submission.csv", [("id", "label"), ("a0", 0), ("a1", 1)])
    write_csv(tmp_path / "a" / "old.csv", [("path", "label"), ("gone.png", "x")])
    write_csv(tmp_path / "twins.csv", [("one", "other"), *(("a0.png", f"b{n}.png") for n in "012")])
    (tmp_path / "notes.csv").write_bytes("кошка,собака".encode("cp1251"))
    (tmp_path / "config.json").write_text("{broken")
    assert count_images(tmp_path) == {"a": 2, "b": 2}
    assert read_source(str(tmp_path)).get_cells("author") == ["Ann", "", "", "Bo"]


def test_unreadable_directory_raises_unless_it_is_a_system_directory(tmp_path, monkeypatch):
    write_tree(tmp_path, "ash elm oak lost+found")
    unreadable = {"lost+found"}
    scandir = os.scandir

    def mock_scandir(path):  # Real permissions would not stop root.
        if Path(path).name in unreadable:
            raise PermissionError(errno.EACCES, "Permission denied", str(path))
        return scandir(path)

    monkeypatch.setattr(os, "scandir", mock_scandir)
    assert count_images(tmp_path) == {"ash": 2, "elm": 2, "oak": 2}
    unreadable.add("oak")
    with pytest.raises(PermissionError, match="oak"):
        count_images(tmp_path)


@pytest.mark.parametrize("archive_format", ["tar", "gztar", "bztar", "xztar", "zstdtar"])
def test_tar_archives(archive_format, tmp_path):
    write_tree(tmp_path / "in", "trees/oak trees/elm")
    (tmp_path / "in/trees/oak/again.png").hardlink_to(tmp_path / "in/trees/oak/0.png")
    archive = shutil.make_archive(tmp_path / "trees", archive_format, tmp_path / "in")
    assert (count_images(archive), read_source(archive).name) == ({"oak": 3, "elm": 2}, "trees")
    with tarfile.open(archive) as tar_file:
        assert sum(member.islnk() for member in tar_file) == 1


@pytest.mark.parametrize(
    ("name", "target", "bias"),
    [("cmnist", "digit", "colour"), ("cifar10c", "object", "corruption"), ("x", "label", "bias")],
)
def test_align_conflict_data_sets_are_identified(name, target, bias, tmp_path):
    files = "1pct/align/7/{}_7_7.png 1pct/conflict/1/{}_1_0.png 1pct/valid/{}_1_9.png"
    files += " test/7/{}_7_1.png"
    source = read_source(str(write_tree(tmp_path / name, files, 1)))
    assert (source.columns, source.terms) == ((target, bias, "split"), None)
    rows = [" ".join(row.cells) for row in source.rows]
    assert rows == ["7 7 train", "1 0 train", "1 9 val", "7 1 test"]


def test_directory_column_is_added_under_the_name_in_its_note(tmp_path):
    files = sorted(write_tree(tmp_path, "a b").rglob("*.png"))
    table = write_csv(tmp_path / "t.csv", [("path", "site"), *zip(files, "xyxy", strict=True)])
    source = read_source(str(table))
    assert source.get_cells("folder") == [*"aabb"]
    assert "the column 'folder'" in source.notes[-1]


def test_official_celeba_layout(tmp_path):
    write_tree(tmp_path, "Img/img_align_celeba/00000{}.jpg")
    for name, text in {
        "Anno/list_attr_celeba.txt": "2\nMale Smiling Young\n000000.jpg 1 -1 1\n000001.jpg -1 1 1",
        "Anno/identity_CelebA.txt": "000000.jpg 7\n000001.jpg 8",
        "Eval/list_eval_partition.txt": "000000.jpg 0\n000001.jpg 2",
    }.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    rows = read_source(str(tmp_path)).rows
    assert ["".join(row.cells) for row in rows] == ["10107", "01128"]
    assert all(row.path.is_file() for row in rows)


def test_summary_reports_the_inferred_layout(tmp_path):
    text = trainer.inspect(
        write_tree(tmp_path, "seg_train/a seg_train/b seg_test/all", 6)
    ).as_text()
    assert "'seg_train/a/0.png' is read as the class 'a' in train." in text
    assert "6 images in 'seg_test/all' have no class." in text
