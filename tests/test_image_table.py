"""The table of per-image results, in the row order of the user's data."""

import numpy as np
import pandas as pd
import pytest
from helpers import QUICK, QUICK_FLAGS, read_csv, write_csv

import trainer
from trainer.cli import main
from trainer.data.sources import demo
from trainer.utils.progress import SILENT


def test_the_command_writes_a_row_for_each_input_row(shapes, shape_models, tmp_path):
    header, *rows = read_csv(shapes)
    (tmp_path / "images").symlink_to(shapes.parent / "images")
    (tmp_path / "corrupt.png").write_bytes(b"corrupt")
    rows = np.random.default_rng(0).permutation(rows).tolist()
    rows[3:3] = [["missing.png", *rows[0][1:]], ["corrupt.png", *rows[0][1:]]]
    data, file = write_csv(tmp_path / "data.csv", [header, *rows]), tmp_path / "table.csv"
    flags = ["--target=shape", "--method=vanilla", f"--out={tmp_path / 'out'}", f"--table={file}"]
    assert main(["train", str(data), *flags, *QUICK_FLAGS]) == 0

    table = pd.read_csv(file)
    assert list(table["path"]) == [row[0] for row in rows]
    assert list(table.index[table["note"].notna()]) == [3, 4]
    assert "Left out" not in table["note"][3] + table["note"][4]
    del rows[3:5]
    used = table.drop([3, 4])
    assert used[["label", "split"]].to_numpy().tolist() == [[row[1], row[-1]] for row in rows]
    records = trainer.predict(tmp_path / "out/vanilla", [tmp_path / row[0] for row in rows[:20]])
    assert list(used["vanilla"][:20]) == [record["label"] for record in records]
    assert list(used["vanilla_probability"][:20]) == pytest.approx(
        [max(record["probabilities"].values()) for record in records], abs=2e-3
    )
    assert main(["train", str(data), *flags, *QUICK_FLAGS]) == 1  # It replaces no file.


@pytest.mark.usefixtures("reduced_search")
def test_a_frame_keeps_its_index_and_gets_attribute_values_and_label_errors(demo_models, tmp_path):
    rows = demo.read_source(SILENT).rows
    frame = pd.DataFrame([row.cells for row in rows], columns=[*demo.VALUES, "split"])
    frame = frame.assign(path=[str(row.path) for row in rows]).sample(frac=0.5, random_state=0)
    mislabelled = frame.index[frame["split"] == "train"][:3]
    frame.loc[mislabelled, "shape"] = frame["shape"][mislabelled].map(
        {"disc": "square", "square": "disc"}
    )
    options = {"size": demo_models["vanilla"].card.preprocessing.size, "methods": ["echo-pd"]}
    models = trainer.train(frame, target="shape", **QUICK | options, out=tmp_path)
    table = trainer.picture_table(models, frame)

    assert table.index.equals(frame.index)
    assert list(table["path"]) == list(frame["path"])
    assert set(mislabelled) <= set(table["label_doubt"].nlargest(10).index)
    assert (table["likely_label"][mislabelled] != frame["shape"][mislabelled]).any()
    for bias in ("background", "colour"):
        tables = [pd.crosstab(table[f"shortcut_{number}"], frame[bias]) for number in (1, 2)]
        assert max(counts.max(axis=1).sum() for counts in tables) > 0.95 * len(frame)


def test_the_table_needs_the_data_that_the_models_were_trained_on(shape_models):
    with pytest.raises(trainer.EvenhandError, match="do not say where their data is"):
        trainer.picture_table(shape_models)
