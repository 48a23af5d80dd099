"""Limits on `audit` and `evaluate`: a metric that was not measured misses its limit."""

import itertools

import numpy as np
import pytest
from helpers import run_cli, write_csv

GROUP_LIMITS = ["--min-worst-group=0.9", "--min-average-group=0.9", "--max-equal-odds=0.1"]
TRAIN_ROWS = [(y, site, y, "train") for y, site in [(0, "a"), (1, "b")] * 9 + [(0, "b"), (1, "a")]]


def make_rows(label, site, correct_count, error_count=0):
    predictions = [label] * correct_count + [1 - label] * error_count
    return [(label, site, prediction, "test") for prediction in predictions]


def make_correct_rows(group_size, labels=(0, 1), sites="ab"):
    groups = itertools.product(labels, sites)
    return [row for label, site in groups for row in make_rows(label, site, group_size)]


@pytest.fixture
def run_audit(tmp_path):
    def run_audit(rows, *options):
        table = write_csv(tmp_path / "p.csv", [("y", "site", "prediction", "split"), *rows])
        return run_cli("audit", table, "--target=y", *options)

    return run_audit


@pytest.mark.parametrize("limit", [*GROUP_LIMITS, "--max-bias-gap=0.1"])
@pytest.mark.parametrize(
    ("correct_count", "error_count", "exit_code"), [(0, 450, 3), (0, 2, 0), (450, 0, 0)]
)
def test_ungrouped_rows_miss_a_limit_if_they_could_change_the_outcome(
    run_audit, limit, correct_count, error_count, exit_code
):
    ungrouped = [row for y in (0, 1) for row in make_rows(y, "", correct_count, error_count)]
    result = run_audit(TRAIN_ROWS + make_correct_rows(40) + ungrouped, "--bias=site", limit)
    assert result.returncode == exit_code
    assert ("900 images in no group" in result.stderr) == (exit_code == 3)


@pytest.mark.parametrize(("error_count", "exit_code"), [(10, 0), (11, 3)])
def test_the_worst_case_adds_every_ungrouped_error_to_one_group(run_audit, error_count, exit_code):
    rows = make_correct_rows(90) + make_rows(0, "", 0, error_count)  # 90 / (90 + 10) is 0.9.
    assert run_audit(rows, "--bias=site", "--min-worst-group=0.9").returncode == exit_code


@pytest.mark.parametrize("limit", GROUP_LIMITS)
@pytest.mark.parametrize(("group_size", "exit_code"), [(1, 3), (29, 3), (30, 0)])
def test_a_small_group_misses_a_limit(run_audit, limit, group_size, exit_code):
    assert run_audit(make_correct_rows(group_size), "--bias=site", limit).returncode == exit_code


@pytest.mark.parametrize("limits", [[], ["--min-worst-group=0.9"]])
@pytest.mark.parametrize(("min_size", "exit_code"), [(5, 0), (6, 3), (0, 2)])
def test_min_group_size_sets_the_smallest_group(run_audit, limits, min_size, exit_code):
    result = run_audit(make_correct_rows(5), "--bias=site", f"--min-group-size={min_size}", *limits)
    assert result.returncode == exit_code


@pytest.mark.parametrize("limit", [*GROUP_LIMITS, "--min-accuracy=0.9"])
def test_a_single_class_passes_no_limit(run_audit, limit):
    result = run_audit(make_correct_rows(50, labels=[1]), "--bias=site", limit)
    assert result.returncode == 3
    assert "Fewer than two classes" in result.stderr


def test_a_bias_with_one_value_passes_no_group_limit(run_audit):
    result = run_audit(make_correct_rows(50, sites="a"), "--bias=site", "--min-worst-group=0.9")
    assert result.returncode in (1, 3)
    assert "one value" in result.stderr


@pytest.mark.parametrize("limit", GROUP_LIMITS[:2])
def test_a_group_limit_does_not_fall_back_on_classes(run_audit, limit):
    result = run_audit(make_correct_rows(50), limit)
    assert result.returncode == 3
    assert "--bias" in result.stderr
    assert "--min-worst-class" in result.stderr


@pytest.mark.parametrize(("limit", "exit_code"), [(0.8, 0), (0.81, 3)])
def test_min_worst_class_counts_ungrouped_rows(run_audit, limit, exit_code):
    rows = make_correct_rows(40) + make_rows(1, "", 0, 20)
    assert run_audit(rows, "--bias=site", f"--min-worst-class={limit}").returncode == exit_code


@pytest.mark.parametrize(("limit", "exit_code"), [(0.39, 3), (0.4, 0)])
def test_opposite_gaps_do_not_cancel_in_a_limit(run_audit, limit, exit_code):
    rows = [row for y in (0, 1) for row in make_rows(y, "a", 90, 10) + make_rows(y, "b", 50, 50)]
    result = run_audit(TRAIN_ROWS + rows, "--bias=site", f"--max-bias-gap={limit}")
    assert result.returncode == exit_code


def test_the_worst_group_s_row_shows_that_group_s_interval(run_audit):
    rows = make_rows(0, "a", 38, 2) + make_rows(0, "b", 2) + make_correct_rows(40, labels=[1])
    # scipy.stats.binomtest(38, 40).proportion_ci() is 0.831 to 0.994.
    assert "95.0 (83.1-99.4)  worst" in run_audit(rows, "--bias=site").stdout


def test_the_headline_of_95_rows_in_32_groups_is_pooled(tmp_path):
    groups = np.repeat(list(np.ndindex((2,) * 5)), 3, axis=0)[:94].tolist()  # The last has one row.
    rows = [(*group, group[0]) for group in [*groups, groups[0]]]
    rows[93] = (1, 1, 1, 1, 1, 0)
    table = write_csv(tmp_path / "p.csv", [("y", *"pqrs", "prediction"), *rows])
    options = [f"--bias={name}" for name in "pqrs"]
    result = run_cli("audit", table, "--target=y", *options, "--report", tmp_path / "r.html")
    headline = next(line for line in result.stdout.splitlines() if line.startswith("Worst"))
    assert "95.5 (" in headline  # 21 of the 22 rows with y = 1 and p = 1.
    results = (tmp_path / "r.html").read_text("utf-8").partition("<h2>Accuracy<")[2]
    assert ">95.5% (" in results.partition("</table>")[0]
