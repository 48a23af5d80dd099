import re
import shutil

import pandas as pd
import pytest
from helpers import load_test_dataset, write_noise
from hypothesis import given
from hypothesis import strategies as st

from trainer.data.tables.attributes import read_attribute
from trainer.metrics.groups import UNKNOWN
from trainer.utils.errors import EvenhandError

HEADER = ("path", "drink", "tall", "split")
ROWS = [
    (f"img/é{index}.png", ("Café crème", "None", "NA")[index % 3], str(index // 3 % 2), split)
    for index, split in enumerate(["train"] * 12 + ["val"] * 6 + ["test"] * 6)
]


@pytest.fixture
def data_directory(tmp_path):
    for index, row in enumerate(ROWS):
        write_noise(tmp_path / row[0], index)
    return tmp_path


def format_table(rows=ROWS, header=HEADER, separator=","):
    return "".join(separator.join(row) + "\n" for row in [header, *rows])


def format_modified_table(column, transform):
    """Return the CSV text of `ROWS`, with `transform(cell, row_index)` applied to `column`."""
    rows = [list(row) for row in ROWS]
    for index, row in enumerate(rows):
        row[column] = transform(row[column], index)
    return format_table(rows)


def replace_cell(column, row_index, value):
    return format_modified_table(column, lambda cell, index: value if index == row_index else cell)


def load_table(data_directory, content, name="labels.csv", **options):
    (data_directory / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_test_dataset(
        data_directory / name, **{"target": "drink", "biases": ("tall",)} | options
    )


def assert_matches_rows(dataset, data_directory):
    assert dataset.skipped == []
    actual = [
        (
            path.relative_to(data_directory).as_posix(),
            dataset.target.values[label],
            str(bias),
            split,
        )
        for path, label, (bias,), split in zip(
            dataset.paths, dataset.labels, dataset.bias_labels, dataset.splits, strict=True
        )
    ]
    assert sorted(actual) == sorted(ROWS)


TABLE_VARIANTS = {
    "clean": format_table(),
    "semicolons": format_table(separator=";"),
    "tabs": format_table(separator="\t"),
    "sep line": "sep=;\n" + format_table(separator=";"),
    "bom": format_table().encode("utf-8-sig"),
    "utf-16": format_table(separator="\t").encode("utf-16"),
    "windows-1252": format_table().encode("cp1252"),
    "crlf": format_table().replace("\n", "\r\n"),
    "cr": format_table().replace("\n", "\r"),
    "blank rows": "\n" + format_table().replace("\n", "\n,,,\n\n"),
    "title": "Drinks, by height; 2024\n\n" + format_table(),
    "padded title": "Image,,,\n,,,\n" + format_table(),
    "invisible padding": format_modified_table(
        1, lambda value, index: value + "\0\u200b\xa0" * (index % 2)
    ),
    "spaces": format_table(separator=" , "),
    "quoted": format_table([[f'"{cell}"' for cell in row] for row in ROWS], separator=", "),
    "header case": format_table(header=("Image Path", "DRINK ", "Tall", "Split")),
    "unnamed images": format_table(header=("snapshot", *HEADER[1:])),
    "index column": format_table(
        [(str(index), *row) for index, row in enumerate(ROWS)], ("", *HEADER)
    ),
    "trailing commas": format_table().replace("\n", ",\n"),
    "repeated header": format_table(ROWS[:9]) + format_table(ROWS[9:]),
    "value case": format_modified_table(
        1, lambda value, index: value.upper() if index < 3 else value
    ),
    "backslashes": format_modified_table(0, lambda path, _: ".\\" + path.replace("/", "\\")),
    "another machine": format_modified_table(
        0, lambda path, _: "C:\\Users\\me\\" + path.replace("/", "\\")
    ),
    "path case": format_modified_table(0, lambda path, _: path.upper()),
    "bare names": format_modified_table(0, lambda path, _: path[4:-4]),
    "minus one": format_modified_table(2, lambda value, _: value.replace("0", "-1")),
    "yes and no": format_modified_table(2, lambda value, _: ("no", "YES")[int(value)]),
    "mixed flags": format_modified_table(
        2, lambda v, index: (v, ("False", "yes")[int(v)], f"{v}.0")[index % 3]
    ),
    "split words": format_modified_table(
        3, lambda s, index: {"val": ("valid", "Validation")[index % 2]}.get(s, s.upper())
    ),
}


@pytest.mark.parametrize("variant", TABLE_VARIANTS)
def test_csv_variants_load_the_same_rows(data_directory, variant):
    assert_matches_rows(load_table(data_directory, TABLE_VARIANTS[variant]), data_directory)


def test_workbook_loads_the_same_rows(data_directory):
    with pd.ExcelWriter(data_directory / "labels.xlsx") as workbook:
        pd.DataFrame([["Read me"]]).to_excel(workbook, sheet_name="About", header=False)
        frame = pd.DataFrame(ROWS, columns=HEADER).astype({"tall": float})
        frame.to_excel(workbook, sheet_name="Labels", startrow=2, startcol=1, index=False)
    assert_matches_rows(
        load_test_dataset(data_directory, target="drink", biases=("tall",)), data_directory
    )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (replace_cell(3, 4, "holdout"), "row 6: the split is 'holdout'"),
        (replace_cell(3, 4, ""), "row 6: the split is ''"),
        (replace_cell(2, 1, "-1"), "row 3: 'tall' holds -1, 0 and 1"),
        (replace_cell(1, 2, "tea, iced"), "row 4 has 5 cells"),
        (replace_cell(1, 2, '"tea'), "row 4 opens a quote"),
        (
            format_modified_table(1, lambda _, index: "NA" if index == 5 else str(index % 2)),
            "row 7: 'na' in the yes/no",
        ),
        (format_modified_table(1, lambda *_: "tea"), "same class, 'tea'"),
        (replace_cell(1, 20, "tee"), "No usable training image has the class 'tee'"),
        (format_modified_table(2, lambda *_: "1"), "only one value"),
        (
            format_modified_table(0, lambda _, index: f"gone{index}.png"),
            "row 2: There is no file 'gone0.png'",
        ),
        (format_table(header=("path", "drink", "Drink", "split")), "Several columns are called"),
        (
            format_table(header=("path", "beverage", "tall", "split")),
            "no column 'drink'.*'beverage'",
        ),
        ("", "lists no images"),
        (format_table([]), "No image can be used"),
    ],
    ids=lambda value: value[:25],
)
def test_invalid_table_raises_a_specific_error(data_directory, content, message):
    with pytest.raises(EvenhandError, match=message):
        load_table(data_directory, content)


def test_ambiguous_file_name_raises(data_directory):
    shutil.copytree(data_directory / "img", data_directory / "old")
    with pytest.raises(EvenhandError, match=re.escape("row 2: 'é0.png' could be any of")):
        load_table(data_directory, format_modified_table(0, lambda path, _: path[4:]))


def test_missing_file_is_not_matched_in_another_directory(data_directory):
    (data_directory / "other").mkdir()
    (data_directory / "img/é0.png").rename(data_directory / "other/é0.png")
    assert load_table(data_directory, format_table()).skipped == [
        ("labels.csv row 2", "There is no file 'img/é0.png'.")
    ]


def test_invalid_rows_are_skipped_with_reasons(data_directory):
    (data_directory / ROWS[0][0]).write_bytes(b"")
    dataset = load_table(data_directory, replace_cell(1, 1, ""))
    reasons = {"labels.csv row 2": "The file is empty.", "labels.csv row 3": "It has no label."}
    assert (dict(dataset.skipped), len(dataset)) == (reasons, 22)


def test_bias_labels_may_be_missing_for_some_rows_or_all(data_directory):
    dataset = load_table(
        data_directory,
        format_modified_table(2, lambda value, index: {0: "", 1: "NA"}.get(index, value)),
    )
    assert (dataset.biases[0].values, (dataset.bias_labels == UNKNOWN).sum()) == (("0", "1"), 2)
    assert load_table(data_directory, format_modified_table(2, lambda *_: "")).biases == ()


def encode_cells(cells, **options):
    origins = [f"row {index}" for index in range(len(cells))]
    return read_attribute("age", cells, origins, is_target=False, **options)


def test_bins_are_left_closed():
    binned, codes = encode_cells(["34", "34,5", "35", "54.9", "55", "n/a"], bins=(55, 35))
    assert binned.values == ("under 35", "35 to under 55", "55 and over")
    assert codes.tolist() == [0, 0, 1, 1, 2, UNKNOWN]
    for cell in ("old", "1,234"):
        with pytest.raises(EvenhandError, match=f"row 1: .*{cell}"):
            encode_cells(["3", cell], bins=(35,))


def test_values_keep_their_original_spelling():
    assert encode_cells(["Yes", "No"])[0].values == ("No", "Yes")
    assert encode_cells(["10", "9", "2.0"])[0].values == ("2", "9", "10")
    assert encode_cells(["M", "F"])[0].names == ("F", "M")


@given(
    st.lists(st.sampled_from(["cat", "Cat", " CAT", "dog", "7", "7.0", "Émeu", "émeu"]), min_size=1)
)
def test_values_are_independent_of_row_order(cells):
    forward, codes = encode_cells(cells)
    backward, reversed_codes = encode_cells(cells[::-1])
    assert forward == backward
    assert codes.tolist() == reversed_codes[::-1].tolist()
    assert len(forward.values) == len({cell.strip().lower()[0] for cell in cells})


@pytest.mark.parametrize(
    ("encoding", "names"),
    [
        ("cp1252", "niño niña pájaro"),
        ("cp1252", "größe Bär Müll"),
        ("cp1252", "maçã pão café"),
        ("cp1250", "kočka pes růže"),
        ("cp1251", "кошка собака ёж"),
        ("cp1253", "γάτα σκύλος ψάρι"),
        ("cp1254", "köpek kuş ağaç"),
        ("cp1257", "katė šuo žąsis"),
        ("cp932", "猫 犬 鳥"),
        ("gbk", "良性 恶性 正常"),
        ("cp949", "고양이 개 새"),
    ],
)
def test_code_page_is_decoded_or_rejected(encoding, names, tmp_path):
    rows = [
        (write_noise(tmp_path / f"{index}.png", index).name, names.split()[index % 3], *row[2:])
        for index, row in enumerate(ROWS)
    ]
    assert set(load_table(tmp_path, format_table(rows)).target.values) == set(names.split())
    if encoding == "cp1252":
        assert set(load_table(tmp_path, format_table(rows).encode(encoding)).target.values) == set(
            names.split()
        )
    else:
        with pytest.raises(EvenhandError, match="Save it as CSV in UTF-8"):
            load_table(tmp_path, format_table(rows).encode(encoding))
