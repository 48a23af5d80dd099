"""The issues that reading a data set reports, and the options that subsample it."""

import json

import pytest
from helpers import load_test_dataset, write_csv, write_noise

import trainer
from trainer.cli import main


@pytest.fixture
def write_table(tmp_path):
    """Return a function from columns to a table that has a new image per row."""

    def write(**columns):
        rows = list(zip(*columns.values(), strict=True))
        paths = [write_noise(tmp_path / f"{index}.png", index).name for index in range(len(rows))]
        body = [(path, *row) for path, row in zip(paths, rows, strict=True)]
        return write_csv(tmp_path / "t.csv", [("path", *columns), *body])

    return write


def test_inspect_reports_each_issue_once_and_keeps_it_in_the_notes(write_table, tmp_path, capsys):
    labels = ["oak"] * 30 + ["NA"] * 5 + ["", "oak", "oak", "NA", "oak", "NA"]
    table = write_table(label=labels, phase=["train"] * 37 + ["val"] * 2 + ["test"] * 2)
    (tmp_path / "36.png").write_bytes(b"")
    assert main(["inspect", str(table), "--json"]) == 0
    output = json.loads(capsys.readouterr().out)
    assert [(issue["kind"], issue["count"]) for issue in output["data_issues"]] == [
        ("skipped_file", 1),
        ("skipped_file", 1),
        ("guessed_column", 39),
        ("missing_values", 7),
        ("imbalance", 5),
        ("small_group", 2),
    ]
    assert main(["inspect", str(table)]) == 0
    terminal = "".join(capsys.readouterr())
    assert terminal.count("t.csv row 38") == 1
    for issue in output["data_issues"]:
        assert issue["message"] in output["notes"]
        assert terminal.count(issue["message"]) == 1


def test_equal_classes_needs_no_skew(write_table):
    splits = ["train"] * 25 + ["val"] * 2 + ["test"] * 6
    table = write_table(label=[0] * 20 + [1] * 5 + [0, 1] * 4, split=splits)
    dataset = load_test_dataset(table, equal_classes=True)
    assert sorted(dataset.split("train").labels) == [0] * 5 + [1] * 5
    assert len(dataset.split("test")) == 6


@pytest.mark.parametrize("fault", ["damaged", "missing", "unlabelled", "deleted"])
@pytest.mark.parametrize("id_format", ["{}", "{:03}"])
def test_ids_that_restart_in_each_split_survive_a_lost_row(fault, id_format, write_table, tmp_path):
    counts = {"test": 10, "val": 6, "train": 14}
    rows = [(split, number) for split, count in counts.items() for number in range(1, count + 1)]
    columns = {
        "id": [id_format.format(number) for _, number in rows],
        "label": ["" if fault == "unlabelled" else "a", *"ba" * 14, "b"],
        "split": [split for split, _ in rows],
    }
    if fault == "deleted":
        columns = {name: cells[1:] for name, cells in columns.items()}
    table = write_table(**columns)
    if fault == "damaged":
        (tmp_path / "0.png").write_bytes(b"")
    elif fault == "missing":
        (tmp_path / "0.png").unlink()
    assert trainer.inspect(table).pictures == {"train": 14, "val": 6, "test": 9}


@pytest.mark.parametrize("number_format", ["{}.25", "-0,{}5", "1e-{}"])
def test_a_continuous_target_is_refused_with_the_option_that_bins_it(number_format, write_table):
    table = write_table(weight=[number_format.format(index % 20) for index in range(60)])
    with pytest.raises(trainer.EvenhandError, match=r"'weight' holds 20 .*bins="):
        trainer.inspect(table)


@pytest.mark.parametrize(("column", "is_reported"), [("age", True), ("class_id", False)])
def test_many_integers_are_reported_unless_they_number_classes(column, is_reported, write_table):
    summary = trainer.inspect(write_table(**{column: [20 + index % 25 for index in range(125)]}))
    assert any("bins=" in note for note in summary.notes) == is_reported
