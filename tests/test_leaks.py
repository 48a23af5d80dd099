"""Images of one subject, and copies of one photo, across splits."""

import warnings
from collections import defaultdict

import numpy as np
import pytest
from helpers import load_test_dataset, write_csv, write_noise
from PIL import Image, ImageEnhance, ImageOps
from tiny_encoder import write_encoder

import trainer
from benchmarks.near_duplicates import draw_fundus, make_dataset
from trainer.data.duplicates import leaks, near_duplicates
from trainer.data.imaging import scanning
from trainer.utils import cache
from trainer.utils.data_issues import DataIssueWarning
from trainer.utils.progress import SILENT, TerminalProgress


def assert_one_split_per_key(dataset, get_key):
    splits_by_key = defaultdict(set)
    for path, split in zip(dataset.paths, dataset.splits, strict=True):
        splits_by_key[get_key(path)].add(split)
    assert {len(splits) for splits in splits_by_key.values()} == {1}


@pytest.fixture(scope="module")
def noise_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("noise")
    for index in range(80):
        write_noise(directory / f"{index}.png", index)
    return directory


def write_id_table(directory, **columns):
    rows = [
        (f"{index}.png", index // 4 % 2, *(get_cell(index) for get_cell in columns.values()))
        for index in range(80)
    ]
    return write_csv(directory / "t.csv", [("path", "label", *columns), *rows])


def get_subject(path):
    return int(path.stem) // 4


@pytest.mark.parametrize(
    "name",
    ["lesion_id", "StudyInstanceUID", "Case No", "participant", "id_video", "anon_patient_id"],
)
def test_common_id_columns_keep_a_subject_in_one_split(name, noise_directory):
    table = write_id_table(noise_directory, id=str, **{name: lambda index: f"x{index // 4}"})
    assert_one_split_per_key(load_test_dataset(table), get_subject)


def test_a_lesion_links_the_rows_whose_patient_is_unknown(noise_directory):
    table = write_id_table(
        noise_directory,
        study_id=lambda index: index % 5,
        patient_id=lambda index: index // 4 if index % 2 else "",
        lesion_id=lambda index: index // 2,
    )
    assert_one_split_per_key(load_test_dataset(table), get_subject)
    expected = load_test_dataset(table).compute_fingerprint()
    assert load_test_dataset(table, id_column="patient_id").compute_fingerprint() == expected


def test_categorical_and_constant_columns_are_not_ids(noise_directory):
    table = write_id_table(
        noise_directory, lesion=lambda index: "abc"[index % 3], patient_id=lambda index: "anonymous"
    )
    assert load_test_dataset(table).options.id_column is None


@pytest.mark.parametrize(
    "names",
    [
        ["{}_jpg.rf.0a1b.jpg", "{}_jpg.rf.99ff.jpg", "{}_jpg.rf.c3d4.jpg"],
        ["{}.png", "{}_aug1.png", "{}_flip_rot90.png"],
        ["{}.png", "aug_0_{}.png", "{} - Copy (2).png"],
        ["patient{}/study1/a.png", "patient{}/study1/b.png", "patient{}/study2/a.png"],
    ],
    ids=lambda names: names[1],
)
def test_paths_identify_copies_and_subjects(names, tmp_path):
    source_by_path = {}
    for index in range(72):
        path = tmp_path / "ab"[index // 3 % 2] / names[index % 3].format(index // 3)
        source_by_path[write_noise(path, index)] = index // 3
    assert_one_split_per_key(load_test_dataset(tmp_path), source_by_path.get)


def draw_scene(seed):
    """Return a random image with structure on two scales, like a photo."""
    rng = np.random.default_rng(seed)
    layers = [
        Image.fromarray(rng.integers(0, 256, (size, size, 3), np.uint8)).resize((96, 96), 3)
        for size in (4, 16)
    ]
    return Image.blend(*layers, 0.35)


TRANSFORMS = [
    lambda image: image,
    lambda image: image.resize((60, 45)),
    ImageOps.mirror,
    lambda image: image.rotate(90),
    lambda image: image.rotate(5, Image.Resampling.BICUBIC),
    lambda image: ImageEnhance.Brightness(image.crop((5, 2, 93, 90))).enhance(0.7),
]


def test_transformed_copies_share_a_split_and_no_other_images_are_linked(tmp_path):
    for index in range(120):
        directory = tmp_path / "ab"[index // 6 % 2]
        directory.mkdir(exist_ok=True)
        TRANSFORMS[index % 6](draw_scene(index // 6)).save(directory / f"{index}.jpg")
    dataset = load_test_dataset(tmp_path)
    assert_one_split_per_key(dataset, lambda path: int(path.stem) // 6)
    assert (len(dataset.split("test")), dataset.near_duplicates) == (24, [])


def test_copies_are_found_among_more_images_than_one_leaf_holds():
    stack = np.random.default_rng(0).integers(0, 256, (1100, 32, 32, 3), np.uint8)
    stack[-20:] = stack[:20, :, ::-1] // 2
    dataset = make_dataset(list(map(Image.fromarray, stack)))
    pairs = np.sort(dataset.rows[near_duplicates.find_pairs(dataset, SILENT)])
    assert sorted(pairs.tolist()) == [[index, 1080 + index] for index in range(20)]


def test_evicted_thumbnails_are_recomputed_unless_the_file_changed(tmp_path, monkeypatch):
    monkeypatch.setenv("EVENHAND_HOME", str(tmp_path / "home"))
    for index in range(20):
        write_noise(tmp_path / f"data/{index % 2}/{index}.png", index)
    dataset = load_test_dataset(tmp_path / "data")
    rows = np.array([3, 1, 3])
    expected = scanning.load_thumbnails(dataset, rows)
    cache.clear()
    assert np.array_equal(scanning.load_thumbnails(dataset, rows), expected)
    write_noise(dataset.paths[0], 99)
    with pytest.raises(trainer.EvenhandError, match="changed after it was checked"):
        scanning.load_thumbnails(dataset, np.array([0]))


def write_splits(directory, train, test, test_labels=None):
    """Write a table of alternating labels, with 4 val images. Test images are saved as JPEG."""
    splits = {"train": train, "val": [draw_scene(900 + seed) for seed in range(4)], "test": test}
    rows = [("path", "label", "split")]
    for split, images in splits.items():
        for index, image in enumerate(images):
            name = f"{split}{index}.{'jpg' if split == 'test' else 'png'}"
            image.save(directory / name)
            label = test_labels[index] if test_labels and split == "test" else index % 2
            rows.append((name, label, split))
    return write_csv(directory / "t.csv", rows)


def get_leak_counts(issues):
    return [issue.count for issue in issues if issue.kind == "leak"]


@pytest.mark.parametrize("label", [1, 0], ids=["same label", "other label"])
def test_a_near_duplicate_of_a_training_image_leaves_the_test_split(label, tmp_path):
    test = [draw_scene(20), draw_scene(21), draw_scene(22), draw_scene(1).resize((64, 64))]
    table = write_splits(tmp_path, list(map(draw_scene, range(8))), test, [0, 1, 0, label])
    with pytest.warns(DataIssueWarning) as caught:
        summary = trainer.inspect(table)
    assert summary.pictures == {"train": 8, "val": 4, "test": 3}
    assert summary.near_copies == [
        ("t.csv row 17", "It is in test, and looks like a copy of t.csv row 3 in train.")
    ]
    assert get_leak_counts(warning.message.issue for warning in caught) == [1]


def test_a_test_split_of_jpeg_copies_is_refused(tmp_path):
    images = list(map(draw_scene, range(20)))
    with pytest.raises(trainer.EvenhandError, match=r"All 20 test .* near-dup.* Add distinct"):
        trainer.inspect(write_splits(tmp_path, images, images))


def test_classes_that_are_one_photo_each_are_refused(tmp_path):
    for index in range(40):
        directory = tmp_path / "ab"[index % 2]
        directory.mkdir(exist_ok=True)
        draw_scene(index % 2).resize((60 + index, 60)).save(directory / f"{index}.png")
    with pytest.raises(trainer.EvenhandError, match="All 8 test images are near-duplicates"):
        trainer.inspect(tmp_path)


def test_different_retinas_are_not_paired_and_a_copy_is(tmp_path):
    test = [*map(draw_fundus, range(30, 39)), draw_fundus(3).resize((128, 128))]
    dataset = load_test_dataset(write_splits(tmp_path, list(map(draw_fundus, range(20))), test))
    assert [origin for origin, _ in dataset.near_duplicates] == ["t.csv row 35"]


def test_identical_parts_with_different_shading_are_not_paired(tmp_path):
    def draw_part(seed):
        shading = Image.fromarray(np.random.default_rng(seed).normal(0, 12, (3, 3)).astype("f"))
        pixels = np.asarray(draw_scene(0)) + np.asarray(shading.resize((96, 96), 3))[..., None]
        return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))

    parts = list(map(draw_part, range(12)))
    assert load_test_dataset(write_splits(tmp_path, parts[:8], parts[8:])).near_duplicates == []


@pytest.mark.parametrize(("related_count", "test_count"), [(2, 6), (8, 8)])
def test_name_matches_are_removed_from_test_unless_they_are_the_majority(
    related_count, test_count, tmp_path
):
    for index in range(8):
        write_noise(tmp_path / f"train/{'ab'[index % 2]}/img{index}.png", index)
        name = f"img{index}_aug1" if index < related_count else f"img{index + 50}"
        write_noise(tmp_path / f"test/{'ab'[index % 2]}/{name}.png", index + 50)
    dataset = load_test_dataset(tmp_path)
    assert len(dataset.split("test")) == test_count
    assert get_leak_counts(dataset.issues) == [related_count]


def test_crop_candidates_from_embeddings_are_verified_on_pixels(tmp_path, capsys):
    test = [draw_scene(20), draw_scene(21), draw_scene(22), draw_scene(1).crop((22, 0, 96, 74))]
    dataset = load_test_dataset(write_splits(tmp_path, list(map(draw_scene, range(8))), test))
    # Rows 13 and 15 both get row 1's embedding, and only row 15 is a copy.
    table = np.eye(16)[np.where(np.isin(dataset.rows, (13, 15)), 1, dataset.rows)]
    embeddings = {split: table[dataset.splits == split] for split in ("train", "val", "test")}
    remaining = leaks.exclude_cropped_duplicates(dataset, embeddings, TerminalProgress())
    assert sorted(remaining.split("test").rows) == [12, 13, 14]
    assert sorted(dataset.rows[~remaining.training_index.contains(dataset)]) == [12, 13, 14]
    assert capsys.readouterr().err.splitlines()[1:] == [
        "  t.csv row 17: It is in test, and looks like a copy of t.csv row 3 in train."
    ]


def test_independent_drawings_are_not_detected_as_crops(shapes):
    dataset = load_test_dataset(shapes, target="shape")
    # These two have a disc on a grid of dots, which a rotation and a crop nearly align.
    pair = dataset.take(np.isin(dataset.origins, ("shapes.csv row 58", "shapes.csv row 63")))
    assert sorted(pair.splits) == ["test", "train"]
    assert not len(near_duplicates.find_cropped_pairs(pair, np.ones((2, 1))))


def train_vanilla(table, directory):
    options = {"methods": ["vanilla"], "settings": {"epochs": 1, "steps_per_epoch": 2}}
    backbone = write_encoder(directory / "encoder.onnx")
    return trainer.train(table, backbone=backbone, out=directory / "out", **options)


def test_a_cropped_copy_stays_out_of_the_card_and_the_table(tmp_path):
    def apply_tint(image, seed):  # So that the mean colours of the tiny encoder identify a scene.
        color = tuple(np.random.default_rng(seed).integers(0, 256, 3).tolist())
        return Image.blend(image, Image.new("RGB", image.size, color), 0.7)

    images = [apply_tint(draw_scene(seed), seed) for seed in range(11)]
    table = write_splits(tmp_path, images[:8], [*images[8:], images[1].crop((22, 0, 96, 74))])
    assert len(load_test_dataset(table).split("test")) == 4
    models = train_vanilla(table, tmp_path)
    assert len(models["vanilla"].scores.labels) == 3
    assert get_leak_counts(models["vanilla"].card.data_issues) == [1]
    notes = trainer.picture_table(models, table)["note"]
    assert list(notes.index[notes.notna()]) == [15]


def test_evaluate_leaves_out_copies_in_another_directory(tmp_path):
    train = list(map(draw_scene, range(8)))
    table = write_splits(tmp_path, train, list(map(draw_scene, range(20, 24))))
    model = train_vanilla(table, tmp_path)["vanilla"]
    copies = [*train[:2], train[2].resize((50, 70)), ImageOps.mirror(train[3])]
    for index, image in enumerate([*copies, *map(draw_scene, range(30, 36))]):
        directory = tmp_path / f"new/{index % 2}"
        directory.mkdir(parents=True, exist_ok=True)
        image.save(directory / f"{index}.jpg", quality=60)
    metrics = trainer.evaluate(model, tmp_path / "new")
    assert metrics.count == 6


def test_a_clean_data_set_gives_no_warning(tmp_path):
    for index in range(140):
        write_noise(
            tmp_path / f"{'test' if index < 60 else 'train'}/{index % 2}/{index}.png", index
        )
    (tmp_path / "README.txt").write_text("Two classes.")
    with warnings.catch_warnings(action="error"):
        assert trainer.inspect(tmp_path).data_issues == []
