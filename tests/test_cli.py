import json
import os
import re
import shutil
import subprocess
import sys

import pytest
from helpers import (
    QUICK_FLAGS,
    SHAPE_FLAGS,
    read_csv,
    run_cli,
    run_evenhand,
    write_csv,
    write_noise,
)
from tiny_encoder import write_encoder


def run_json(*arguments):
    return json.loads(run_cli(*arguments, "--json").stdout)


@pytest.mark.parametrize(
    ("flags", "methods", "heading"),
    [
        (SHAPE_FLAGS, {"active-pd", "echo-pd", "echoes", "vanilla"}, "Gain in the worst group"),
        (["--target=shape"], {"echo-pd", "echoes", "vanilla"}, "Worst pooled group +Average"),
    ],
    ids=["biases", "no biases"],
)
def test_train_writes_the_default_methods(
    flags, methods, heading, shapes, converted_backbone, tmp_path
):
    budget = ["--size=56", "--set=epochs=1", "--set=steps_per_epoch=5"]
    result = run_cli("train", shapes, *flags, *budget, "--out", tmp_path)
    assert (result.returncode, {path.name for path in tmp_path.iterdir()}) == (0, methods)
    assert re.search(heading, result.stdout)
    assert "96 train, 16 val, 32 test" in result.stderr


def test_run_without_out_can_be_listed_used_and_deleted(shapes, home):
    result = run_cli("train", shapes, "--target=shape", "--method=vanilla", *QUICK_FLAGS)
    assert "Computing features on" in result.stderr
    (name,) = (path.name for path in (home / "runs").glob("2*"))
    assert f"{name}  done" in run_cli("list").stdout
    assert run_cli("predict", f"{name}/vanilla", shapes.parent / "images/1.png").returncode == 0
    assert run_cli("delete", "run", name).returncode == run_cli("delete", "cache").returncode == 0
    assert f"{name}  done" not in run_cli("list").stdout
    assert not (home / "cache").exists()


def test_predict_keeps_the_order_and_continues_after_a_bad_file(shape_models, shapes, tmp_path):
    valid = shapes.parent / "images/1.png"
    (tmp_path / "truncated.png").write_bytes(valid.read_bytes()[:200])
    paths = [valid, tmp_path / "truncated.png", tmp_path / "missing.png", valid]
    result = run_cli("predict", shape_models["active-pd"].folder, *paths, "--json")
    records = [json.loads(line) for line in result.stdout.splitlines()]
    assert result.returncode == 1
    assert [record["path"] for record in records] == list(map(str, paths))
    assert [set(record) for record in records[1:3]] == [{"path", "error"}] * 2
    assert list(records[0]) == ["path", "label", "name", "probabilities", "swaps"]
    assert list(records[0]["probabilities"]) == ["disc", "square"]
    assert records[0]["swaps"][1]["proxy"] == {"background": "dots", "colour": "orange"}


def test_control_characters_in_a_file_name_are_escaped(shape_models, shapes, tmp_path):
    shutil.copy(shapes.parent / "images/1.png", tmp_path / "a\x1b[2J.png")
    assert "a\\x1b[2J.png" in run_cli("predict", shape_models["vanilla"].folder, tmp_path).stdout


def test_evaluate_and_inspect_print_one_json_object(shape_models, shapes):
    metrics = run_json("evaluate", shape_models["echoes"].folder, shapes)
    assert metrics["worst_group_accuracy"] == min(group["accuracy"] for group in metrics["groups"])
    assert list(metrics["bias_gaps"]) == list(metrics["equal_odds"]) == ["background", "colour"]
    summary = run_json("inspect", shapes, *SHAPE_FLAGS)
    assert summary["pictures"] == {"train": 96, "val": 16, "test": 32}


def test_evaluate_exits_3_when_a_limit_is_missed(shape_models, shapes):
    model = shape_models["vanilla"]
    evaluate, metrics = ("evaluate", model.folder, shapes, "--json"), model.card.metrics
    odds = max(metrics.equal_odds.values())
    limits = ("--min-worst-group", metrics.worst_group_accuracy, "--max-equal-odds", odds)
    assert run_cli(*evaluate, *limits, "--min-group-size=4").returncode == 0
    assert run_cli(*evaluate, *limits).returncode == 3
    result = run_cli(*evaluate, "--min-accuracy", 1, "--max-equal-odds", odds - 0.001)
    assert (result.returncode, json.loads(result.stdout)["count"]) == (3, 32)
    assert "Missed: accuracy is" in result.stderr
    assert "Missed: equal_odds of" in result.stderr
    result = run_cli(*evaluate, "--min-worst-group", 70)
    assert result.returncode == 2 and "not a fraction" in result.stderr


def test_evaluate_groups_by_biases_that_training_did_not_have(shape_models, shapes, tmp_path):
    run_cli("train", shapes, "--target=shape", "--method=vanilla", *QUICK_FLAGS, "--out", tmp_path)
    expected = json.loads(shape_models["vanilla"].card.metrics.model_dump_json())
    assert run_json("evaluate", tmp_path / "vanilla", shapes, *SHAPE_FLAGS) == expected
    model = shape_models["active-pd"]
    reordered = run_json("evaluate", model.folder, shapes, "--bias=colour", "--bias=background")
    for metric in ("bias_gaps", "counter_p"):
        assert reordered[metric] == pytest.approx(getattr(model.card.metrics, metric))


@pytest.mark.parametrize("defect", ["no column", "empty column", "missing.png", "truncated.png"])
def test_evaluate_misses_the_limit_on_incomplete_data(defect, shape_models, shapes, tmp_path):
    header, *rows = read_csv(shapes)
    rows = [[shapes.parent / path, *cells] for path, *cells in rows]
    (tmp_path / "truncated.png").write_bytes(rows[-1][0].read_bytes()[:99])
    if defect == "no column":
        header[2] = "other"
    elif defect == "empty column":
        rows = [[*row[:2], "", *row[3:]] for row in rows]
    else:
        rows[-1][0] = defect
    table = write_csv(tmp_path / "t.csv", [header, *rows])
    limits = ["--min-worst-group=0", "--min-group-size=1"]
    result = run_cli("evaluate", shape_models["echoes"].folder, table, *limits)
    expected = "every group by background" if "column" in defect else "1 of 32 images"
    assert result.returncode == 3 and expected in result.stderr


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("train nowhere.csv", "no file or directory"),
        ("train {shapes}", "Choose the target column (--target)"),
        ("train {shapes} --target shape --bias shape", "both the target and a bias"),
        ("train {shapes} --target shape --method magic", "no method 'magic'"),
        ("train {shapes} --target shape --method active-pd", "--bias"),
        ("train {shapes} --target shape --size 9", "size: "),
        ("train {shapes} --target shape --skew 95", "skew: "),
        ("train {shapes} --target shape --set alpha=7", "alpha is 7"),
        ("train {shapes} --target shape --set speed=7", "no setting 'speed'"),
        ("train {shapes} --target shape --out {shapes}/inside", "not a writable directory"),
        ("predict smiling/magic a.png", "no model 'smiling/magic'"),
        ("evaluate smiling/vanilla {shapes}", "no column 'Smiling'"),
        ("train {shapes} --target shape --reject 7 --backbone {encoder}", "no shortcut 7"),
        ("train {shapes} --target shape --reject 1 --method vanilla", "Only echo-pd and echoes"),
        ("train {shapes} --target shape --preset accurate --mode full", "for fast mode"),
        ("train {shapes} --target shape --method nowhere.py", "No such file"),
        ("export smiling/vanilla never.onnx --threshold 1", "between 0 and 1"),
        ("report smiling never.html --pictures", "where their data is"),
        ("report smiling {shapes}", "already exists"),
        ("delete trash some-run", "takes no name"),
        ("delete run ..", "no run '..'"),
        ("delete upload ..", "no uploaded data set"),
        ("app --data-root nowhere", "no directory 'nowhere'"),
    ],
)
def test_invalid_input_exits_1_with_its_cause(arguments, cause, shapes, home, tmp_path):
    paths = {"shapes": shapes, "encoder": write_encoder(tmp_path / "encoder.onnx")}
    if "{encoder}" in arguments:
        arguments += " --method echo-pd"
    result = run_cli(*(argument.format(**paths) for argument in arguments.split()))
    assert (result.returncode, result.stdout) == (1, "")
    assert cause in result.stderr.splitlines()[-1]
    assert not list(home.glob("runs/2*")), "An invalid command must not leave a run."


@pytest.mark.parametrize("cause", ["HF_HUB_OFFLINE is set", "not the expected backbone"])
def test_unavailable_backbone_error_names_the_variable(cause, tmp_path):
    (tmp_path / "model.safetensors").write_bytes(b"other weights")
    variables = {
        "EVENHAND_BACKBONE": "" if "OFFLINE" in cause else str(tmp_path),
        "EVENHAND_HOME": str(tmp_path / "home"),
        "HF_HOME": str(tmp_path / "hub"),
        "HF_HUB_OFFLINE": "1",
    }
    result = run_evenhand("predict", "smiling/vanilla", "a.png", env=os.environ | variables)
    assert result.returncode == 1 and cause in result.stderr
    assert "set EVENHAND_BACKBONE" in result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="Other systems reject such file names.")
def test_names_in_any_encoding_print_in_any_locale(tmp_path):
    for index in range(12):
        write_noise(tmp_path / ("猫", os.fsdecode(b"caf\xe9"))[index % 2] / f"{index}.png", index)
    result = run_evenhand("inspect", tmp_path, env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert result.returncode == 0, result.stderr
    assert r"label: caf\xe9" in result.stdout
    assert r"label: \u732b" in result.stdout


def test_process_flushes_its_output_and_prints_no_library_warning(shapes, shape_models, tmp_path):
    """`shape_models` leaves the embeddings in the cache of the session's home."""
    flags = [*SHAPE_FLAGS, *QUICK_FLAGS, "--method=vanilla", f"--out={tmp_path / 'out'}"]
    result = run_evenhand("train", shapes, *flags, check=True)
    assert str(tmp_path / "out" / "vanilla") in result.stdout
    stderr = re.sub(r"Warning: 8 of 8 groups .*", "", result.stderr)  # Evenhand's own data issue.
    assert not re.search("leak|warning|exception", stderr, re.IGNORECASE)


def test_file_left_open_by_user_code_is_flushed_on_exit(tmp_path):
    program = "import sys, trainer.cli; log = open('log', 'w'); log.write('text'); "
    command = [sys.executable, "-c", program + "sys.exit(trainer.cli.run())", "list"]
    subprocess.run(command, cwd=tmp_path, check=True)
    assert (tmp_path / "log").read_text() == "text"
