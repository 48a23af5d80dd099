"""Table formats, multiple tables, path matching and column detection."""

import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import load_test_dataset, write_csv, write_noise
from hypothesis import given
from hypothesis import strategies as st
from test_scientific_images import encode_dicom

import trainer
from trainer.cli import main
from trainer.data.sources.discovery import read_source
from trainer.data.summary import preview_source
from trainer.data.tables.column_roles import list_label_columns
from trainer.data.tables.path_matching import PathIndex
from trainer.utils import option_names
from trainer.utils.errors import EvenhandError

IMAGE_COUNT = 24
NAMES = [f"s{index:02}" for index in range(IMAGE_COUNT)]
FILES = [f"images/{name}.png" for name in NAMES]
LABELS = [("oak", "elm", "ash")[index % 3] for index in range(IMAGE_COUNT)]
EXPECTED_LABELS = dict(zip(NAMES, LABELS, strict=True))


@pytest.fixture
def root(tmp_path):
    for index, file in enumerate(FILES):
        write_noise(tmp_path / "set" / file, index)
    return tmp_path / "set"


def write_table(path, /, **columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    frame = pd.DataFrame(columns)
    if path.suffix == ".parquet":
        frame.to_parquet(path)
    elif path.suffix == ".csv":
        frame.to_csv(path, index=False)
    else:
        frame.to_json(path, orient="records", lines=path.suffix == ".jsonl")
    return path


def load_labels(data, **options):
    dataset = load_test_dataset(data, **options)
    pairs = zip(dataset.paths, dataset.labels, strict=True)
    return {path.name.partition(".")[0]: dataset.target.values[index] for path, index in pairs}


@pytest.mark.parametrize("name", ["t.csv", "t.jsonl", "t.json", "t.parquet", "notes/t.csv"])
@pytest.mark.parametrize("key", [{"file_name": FILES}, {"isic": NAMES}], ids=["paths", "ids"])
def test_each_format_loads_with_paths_or_ids(name, key, root):
    write_table(root / name, number=range(IMAGE_COUNT), **key, label=LABELS)
    assert load_labels(root) == EXPECTED_LABELS


@pytest.mark.parametrize(
    "spelling",
    [
        "set/images/{}.png",
        "old name/images/{}.png",
        "photos/{}.png",
        "images/{}.jpg",
        "/data/upload/3/0a1b2c3d-{}.png",
        "/data/local-files/?d=my%20set/images/{}.png",
        "https://example.org/bucket/{}.png?signature=1",
        "s3://bucket/images/{}.png",
    ],
)
def test_external_paths_match_by_suffix(spelling, root):
    assert (
        load_labels(write_table(root / "t.csv", x=[*map(spelling.format, NAMES)], label=LABELS))
        == EXPECTED_LABELS
    )


def test_paths_resolve_from_a_parent_of_the_table(root):
    assert (
        load_labels(write_table(root / "lists/t.csv", path=FILES, label=LABELS)) == EXPECTED_LABELS
    )


def test_missing_directory_does_not_match_other_images(root):
    missing_files = [file.replace("images", "gone") for file in FILES]
    table = write_table(
        root / "t.csv", path=FILES + missing_files, label=LABELS + ["fir"] * IMAGE_COUNT
    )
    assert load_labels(table) == EXPECTED_LABELS
    assert len(load_test_dataset(table).skipped) == IMAGE_COUNT


def test_numbered_files_match_the_id_column_only(tmp_path):
    for index in range(IMAGE_COUNT):
        write_noise(tmp_path / f"{index:03}.png", index)
    ids = list(range(IMAGE_COUNT))
    write_table(tmp_path / "t.csv", age=ids, id=ids[::-1], label=[index % 2 for index in ids])
    assert load_labels(tmp_path) == {f"{index:03}": str(1 - index % 2) for index in ids}


PATH_COMPONENT = st.text("abAé1 _", min_size=1, max_size=3)


@given(
    st.lists(st.lists(PATH_COMPONENT, min_size=1, max_size=4), min_size=1, max_size=12),
    st.lists(PATH_COMPONENT, max_size=2),
    st.integers(0, 3),
    st.sampled_from("/\\"),
    st.sampled_from([".png", ".PNG", ""]),
)
def test_path_index_matches_brute_force(paths, prefix, start, separator, extension):
    def count_common_suffix(first, second):
        pairs = zip(first[::-1], second[::-1], strict=False)
        return [*(a.lower() == b.lower() for a, b in pairs), False].index(False)

    path_index = PathIndex(["/".join(parts) + ".png" for parts in paths])
    for parts in paths:
        query = prefix + parts[min(start, len(parts) - 1) :]
        lengths = [count_common_suffix(query, other) for other in paths]
        expected = [index for index, length in enumerate(lengths) if length == max(lengths)]
        assert sorted(path_index.match(separator.join(query) + extension).indices) == expected


@pytest.mark.parametrize(
    "names",
    [
        ("train.csv", "test.csv"),
        ("meta/Training_set.csv", "meta/holdout.jsonl"),
        ("train/metadata.parquet", "test/metadata.parquet"),
    ],
)
def test_one_table_per_split(names, root):
    write_table(root / names[0], path=FILES[:18], label=LABELS[:18])
    write_table(root / names[1], Label=LABELS[18:], path=FILES[18:])
    assert load_labels(root) == EXPECTED_LABELS
    assert {path.stem for path in load_test_dataset(root).split("test").paths} == set(NAMES[18:])


def test_unlabelled_test_table_is_excluded(root):
    ages = list(range(IMAGE_COUNT))
    write_table(root / "train.csv", id=NAMES[:18], age=ages[:18], species=LABELS[:18])
    write_table(root / "test.csv", id=NAMES[18:], age=ages[18:])
    write_table(root / "answers_example.csv", id=NAMES[18:], species="oak")
    assert load_labels(root) == dict(list(EXPECTED_LABELS.items())[:18])


def test_repeated_ids_resolve_by_the_split_of_the_table(tmp_path):
    for index, (split, name) in enumerate((s, n) for s in ("train", "test") for n in NAMES):
        write_noise(tmp_path / f"{split}_images" / f"{name}.png", index)
    for split in ("train", "test"):
        write_table(tmp_path / f"{split}.csv", id=NAMES, label=LABELS)
    parents = [row.path.parent.name for row in read_source(str(tmp_path)).rows]
    assert parents == ["train_images"] * IMAGE_COUNT + ["test_images"] * IMAGE_COUNT


def test_repeated_file_names_resolve_by_split_and_class_cells(tmp_path):
    rows = [(split, label, "0.png") for split in ("train", "test") for label in ("oak", "elm")]
    files = [write_noise(tmp_path.joinpath(*row), index) for index, row in enumerate(rows)]
    table = write_csv(tmp_path / "t.csv", [("split", "label", "file"), *rows])
    assert [row.path for row in read_source(str(table)).rows] == files


def test_overlapping_tables_raise(root):
    for name in ("train_1.csv", "train_2.csv"):
        write_table(root / name, path=FILES, label=LABELS)
    with pytest.raises(EvenhandError, match=r"Several tables .*'train_1.csv', 'train_2.csv'"):
        load_test_dataset(root)


def test_parquet_shards_with_embedded_images_and_class_indices(root, tmp_path):
    class_names = ["oak", "elm", "ash"]
    metadata = json.dumps(
        {"info": {"features": {"label": {"names": class_names, "_type": "ClassLabel"}}}}
    )
    (tmp_path / "hub").mkdir()
    for name, rows in {
        "train-0-of-2": range(9),
        "train-1-of-2": range(9, 18),
        "test-0-of-1": range(18, 24),
    }.items():
        columns = {
            "mask": [b"no image"] * len(rows),
            "image": [
                {"bytes": (root / FILES[index]).read_bytes(), "path": NAMES[index]}
                for index in rows
            ],
            "label": [-1 if "test" in name else index % 3 for index in rows],
            "embedding": [[0.5, 1.5]] * len(rows),
        }
        pq.write_table(
            pa.table(columns, metadata={"huggingface": metadata}), tmp_path / f"hub/{name}.parquet"
        )
    assert load_labels(tmp_path / "hub", confine_to=tmp_path / "hub") == dict(
        list(EXPECTED_LABELS.items())[:18]
    )
    dataset = load_test_dataset(tmp_path / "hub")
    assert all(p.read_bytes() == (root / f"images/{p}.png").read_bytes() for p in dataset.paths)
    assert list_label_columns(dataset.source) == ["label"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        (
            "t.jsonl",
            b'{"path": "a.png", "label": 1}\n{"path": ',
            "t.jsonl is not valid JSON.*line 2",
        ),
        ("t.parquet", b"PAR1 cut short", "cannot be read as Parquet"),
    ],
)
def test_corrupt_table_raises(name, content, message, root):
    (root / name).write_bytes(content)
    with pytest.raises(EvenhandError, match=message):
        load_test_dataset(root)


def test_mask_column_is_ignored(root):
    for index, name in enumerate(NAMES):
        write_noise(root / f"masks/{name}.png", 100 + index)
    for key in (FILES, NAMES):
        table = write_table(
            root / "t.csv", mask=[f"masks/{n}.png" for n in NAMES], scan=key, species=LABELS
        )
        assert {path.parent.name for path in load_test_dataset(table).paths} == {"images"}


def make_one_hot_columns(prefix=""):
    return {prefix + name: [float(name == label) for label in LABELS] for name in LABELS[:3]}


def test_one_hot_columns_are_decoded(root):
    table = write_table(
        root / "t.csv", path=FILES, old=[1, 1, 0, 0] * 6, **make_one_hot_columns(), fir=0
    )
    assert load_labels(table) == EXPECTED_LABELS
    assert list_label_columns(read_source(str(table))) == ["old", "class"]
    assert load_labels(table, target="elm")["s01"] == "1"


def test_one_hot_attribute_is_not_the_default_target(root):
    table = write_table(
        root / "t.csv", path=FILES, health=["ill", "well"] * 12, **make_one_hot_columns("tree_")
    )
    with pytest.raises(EvenhandError, match="Choose the target"):
        load_test_dataset(table)
    assert load_labels(table, target="tree") == EXPECTED_LABELS


@pytest.mark.parametrize(
    "labels",
    [
        {"old": [1, 1, 0] * 8, "ill": [0, 1, 1] * 8},
        {"labels": [["old"], ["old", "ill"], ["ill"]] * 8},
    ],
    ids=["columns", "lists"],
)
def test_multi_label_error_names_the_option_of_each_interface(labels, root):
    table = write_table(root / "t.parquet", path=FILES, **labels)
    for name, option_name in {
        "command": "--target",
        "python": "target=",
        "dashboard": "Target",
    }.items():
        with (
            option_names.use_interface(name),
            pytest.raises(EvenhandError, match=f"several .*{option_name}.*'ill'"),
        ):
            load_test_dataset(table)
    assert preview_source(str(table), None).is_multi_label
    assert [load_labels(table, target="ill")[name] for name in NAMES[:3]] == ["0", "1", "1"]


def test_cli_and_api_errors_use_their_option_names(root, capsys):
    table = write_table(root / "t.csv", path=FILES, a=LABELS, b=LABELS)
    assert main(["inspect", str(table)]) == 1
    assert "(--target)" in capsys.readouterr().err
    with pytest.raises(EvenhandError, match=r"\(target=\)"):
        trainer.inspect(table)


def test_letter_labels_are_case_sensitive_except_for_typos(root):
    assert set(
        load_labels(write_table(root / "t.csv", path=FILES, label=[*"Aab"] * 8)).values()
    ) == {*"Aab"}
    table = write_table(root / "t.csv", path=FILES, label=[*"Ab", *"ab" * 11])
    assert "'a' and 'A' are one" in trainer.inspect(table).as_text()


@pytest.mark.parametrize(
    "column",
    [
        {"fold": ["train"] * 18 + ["test"] * 6},
        {"Usage": ["Training"] * 18 + ["PublicTest", "PrivateTest"] * 3},
        {"phase": ["train"] * 18 + ["eval"] * 6},
        {"is_train": [True] * 18 + [False] * 6},
        {"is_test": [0] * 18 + [1] * 6},
    ],
    ids=lambda column: next(iter(column)),
)
def test_split_column_is_detected_under_other_names(column, root):
    dataset = load_test_dataset(write_table(root / "t.csv", path=FILES, species=LABELS, **column))
    assert {path.stem for path in dataset.split("test").paths} == set(NAMES[18:])


def test_numbered_folds_are_ignored_and_conflicting_split_columns_raise(root):
    summary = trainer.inspect(
        write_table(root / "t.csv", path=FILES, species=LABELS, fold=[0, 1, 2, 2] * 6)
    )
    assert "'fold' is not used" in summary.as_text()
    splits = ["train"] * 18 + ["test"] * 6
    with pytest.raises(EvenhandError, match="any of 'a', 'b'"):
        load_test_dataset(
            write_table(root / "t.csv", path=FILES, species=LABELS, a=splits, b=splits[::-1])
        )


def test_dicom_fields_become_columns(tmp_path):
    for index in range(IMAGE_COUNT):
        (tmp_path / LABELS[index]).mkdir(exist_ok=True)
        header = {
            "Manufacturer": "AB"[index % 2],
            "PatientAge": ("011M", "070Y")[index % 2],
            "PatientID": f"p{index // 2}",
        }
        pixels = np.random.default_rng(index).integers(0, 256, (8, 8), "u2")
        (tmp_path / LABELS[index] / f"IM{index}").write_bytes(encode_dicom(pixels, **header))
    dataset = load_test_dataset(tmp_path, biases=("maker", "PatientAge"))
    assert list_label_columns(dataset.source) == ["label", "Manufacturer", "PatientAge"]
    assert (dataset.options.id_column, dataset.biases[0].values) == ("PatientID", ("A", "B"))
    assert sorted(dataset.bias_labels.tolist()) == [[0, 0]] * 12 + [[1, 2]] * 12
