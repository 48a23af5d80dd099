"""Creating, deduplicating and resampling splits, and their summary."""

import shutil
from collections import Counter, defaultdict

import numpy as np
import pytest
from helpers import load_test_dataset, write_csv, write_noise
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import trainer
from trainer.metrics.groups import count_groups
from trainer.utils.errors import EvenhandError


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("noise")
    for index in range(400):
        write_noise(directory / f"{index}.png", index)
    shutil.copy(directory / "0.png", directory / "copy.png")
    Image.open(directory / "0.png").save(directory / "resaved.bmp")
    return directory


def write_table(directory, header, rows):
    return write_csv(directory / "table.csv", [("path", *header), *rows])


def get_splits(dataset):
    return dict(zip((path.name for path in dataset.paths), dataset.splits, strict=True))


def count_split_groups(dataset, split):
    subset = dataset.split(split)
    return count_groups(subset.labels, subset.bias_labels, subset.group_shape).tolist()


def test_a_generated_split_is_stratified_seeded_and_independent_of_row_order(directory):
    rows = [(f"{index}.png", index % 2, int(index < 40)) for index in range(400)]

    def load_rows(rows, seed=0):
        return load_test_dataset(
            write_table(directory, ("label", "rare"), rows), biases=("rare",), split_seed=seed
        )

    first = load_rows(rows)
    assert [count_split_groups(first, split)[0] for split in ("train", "val", "test")] == [
        [117, 13],
        [27, 3],
        [36, 4],
    ]
    assert get_splits(load_rows(rows[::-1])) == get_splits(first)
    assert get_splits(load_rows(rows, seed=1)) != get_splits(first)


@given(st.integers(0, 1000))
def test_copies_and_shared_ids_stay_in_one_split(directory, seed):
    rows = [(f"{index}.png", index % 2, f"person {index // 3}") for index in range(90)]
    rows += [("copy.png", 0, "person 7"), ("resaved.bmp", 0, "")]
    splits = get_splits(
        load_test_dataset(write_table(directory, ("label", "Person ID"), rows), split_seed=seed)
    )
    by_person = defaultdict(set)
    for name, _, person in rows:
        by_person[person].add(splits[name])
    assert all(len(person_splits) == 1 for person_splits in by_person.values())
    assert by_person["person 0"] == by_person["person 7"] == by_person[""]
    assert set(splits.values()) == {"train", "val", "test"}


def test_a_test_image_is_never_trained_on(directory):
    rows = [(f"{index}.png", index % 2, "train" if index < 30 else "test") for index in range(40)]
    table = write_table(directory, ("label", "split"), [*rows, ("resaved.bmp", 0, "test")])
    splits = get_splits(load_test_dataset(table))
    assert ("0.png" in splits, splits["resaved.bmp"]) == (False, "test")
    assert Counter(splits.values())["test"] == 11
    assert trainer.inspect(table).repeats == [
        ("table.csv row 2", "Left out of train: the same as table.csv row 42 in test.")
    ]


def write_balanced_table(directory):
    splits = ["train"] * 384 + ["val"] * 8 + ["test"] * 8
    rows = [
        (f"{index}.png", index % 2, index // 2 % 2, index // 4 % 2, splits[index])
        for index in range(400)
    ]
    return write_table(directory, ("label", "p", "q", "split"), rows)


def test_resampling_reaches_the_skew_and_leaves_the_test_split(directory):
    one_bias = load_test_dataset(write_balanced_table(directory), biases=("p",), skew=0.96)
    assert (count_split_groups(one_bias, "train"), count_split_groups(one_bias, "test")) == (
        [[96, 4], [4, 96]],
        [[2, 2], [2, 2]],
    )
    two_biases = load_test_dataset(write_balanced_table(directory), biases=("p", "q"), skew=0.8)
    assert count_split_groups(two_biases, "train") == [[[48, 12], [12, 3]], [[3, 12], [12, 48]]]
    assert (
        count_split_groups(
            load_test_dataset(write_balanced_table(directory), biases=("p",), fraction=0.25),
            "train",
        )
        == [[24, 24]] * 2
    )
    with pytest.raises(EvenhandError, match="needs a bias column"):
        load_test_dataset(write_balanced_table(directory), skew=0.9)


def test_the_summary_gives_correlations_and_small_groups(directory):
    summary = trainer.inspect(write_balanced_table(directory), biases=["p"], skew=0.96)
    (correlation,) = summary.correlations
    assert (correlation.aligned_share, correlation.cramers_v) == pytest.approx((0.96, 0.92))
    assert {group.verdict for group in summary.groups} == {"too small to judge"}
    assert repr(summary).splitlines()[0].endswith("200 train, 8 val, 8 test")
    assert "and 3 more" in summary.as_text(1)

    rows = [(f"{index}.png", index % 2, int(index % 2 and index % 3 == 0)) for index in range(400)]
    groups = trainer.inspect(write_table(directory, ("label", "p"), rows), biases=["p"]).groups
    assert [group.verdict for group in groups[:2]] == ["", "unknown: no test images"]


@given(st.integers(0, 1000))
def test_an_id_in_two_of_the_user_s_splits_stays_in_the_later_one(directory, seed):
    rng = np.random.default_rng(seed)
    splits = ["train"] * 80 + ["val"] * 10 + ["test"] * 10
    people = [*rng.choice([*map(str, range(60)), "", "NA"], 100)]
    rows = [(f"{index}.png", index % 2, people[index], splits[index]) for index in range(100)]
    actual = get_splits(
        load_test_dataset(write_table(directory, ("label", "patient", "split"), rows))
    )
    last_split = dict(zip(people, splits, strict=True))
    assert actual == {
        name: split
        for name, _, person, split in rows
        if person in ("", "NA") or split == last_split[person]
    }


def test_row_numbers_that_restart_in_each_split_are_not_ids(directory):
    sizes = {"train": 40, "val": 30, "test": 30}
    id_cells = [(number, split) for split, size in sizes.items() for number in range(size)]
    rows = [(f"{index}.png", index % 2, *cells) for index, cells in enumerate(id_cells)]
    assert trainer.inspect(write_table(directory, ("label", "id", "split"), rows)).pictures == sizes
