"""The sampler, loss and transform for a user's own training loop."""

import pickle
import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from stamps import add_stamp, draw_shape
from torch.testing._internal.distributed.fake_pg import FakeStore
from user_models import CLASSES, IS_STAMPED, LABELS, write_stamped_colours

import trainer
from trainer.data.sources import demo
from trainer.shortcuts.weights import compute_offsets
from trainer.utils.errors import EvenhandError

MANUAL_PAGE = Path(__file__).parents[1] / "docs" / "training-loop.md"


@pytest.fixture(scope="module")
def data(shared, converted_backbone):
    return write_stamped_colours(shared)


@pytest.fixture(scope="module")
def findings(data):
    return trainer.find_shortcuts(data, size=demo.SIZE)


def test_the_sampler_draws_conflicting_training_rows_more_often(findings):
    sampler = findings.make_sampler()
    epochs = [list(sampler) for _ in range(20)]
    rows, is_train = np.concatenate(epochs), (findings.table.split == "train").to_numpy()
    assert len(sampler) == len(epochs[0]) == is_train.sum() and is_train[rows].all()
    # The square root of the weights turns odds of 1 to 12 into 1 to 3.5.
    assert np.mean((IS_STAMPED != LABELS)[rows]) == pytest.approx(0.22, abs=0.04)
    assert epochs[0] != epochs[1]
    sampler.set_epoch(1)
    assert list(sampler) == epochs[1]


def test_offsets_are_the_weighted_class_posteriors():
    labels, values = np.array([0, 0, 1, 1]), np.array([[0], [1], [0], [1]])
    offsets, domains = compute_offsets(labels, values, np.array([3.0, 1, 1, 5]), 2)
    assert np.exp(offsets[domains[:2]]) == pytest.approx(np.array([[3 / 4, 1 / 4], [1 / 6, 5 / 6]]))


def test_the_loss_is_higher_on_conflicts_and_checks_its_labels(findings):
    rows = torch.tensor(np.flatnonzero(findings.table.split == "train"))
    labels, logits = torch.tensor(LABELS)[rows], torch.zeros(len(rows), 2)
    is_conflicting = torch.tensor(IS_STAMPED != LABELS)[rows]
    for classes, class_labels in ((CLASSES, labels), (CLASSES[::-1], 1 - labels)):
        loss = findings.make_loss(classes)
        for mask, probability in ((is_conflicting, 0.22), (~is_conflicting, 0.78)):
            value = loss(logits[mask], class_labels[mask], rows[mask])
            assert float((-value).exp()) == pytest.approx(probability, abs=0.05)
        with pytest.raises(EvenhandError, match="order of the logits"):
            loss(logits, 1 - class_labels, rows)
    plain = findings.make_mitigation(rejected=[1])
    assert not plain.transforms
    assert float(plain.make_loss(CLASSES)(logits, labels, rows)) == pytest.approx(np.log(2), 0.01)


@pytest.mark.usefixtures("reduced_search")
def test_rows_are_in_the_users_order_despite_a_missing_file(data, tmp_path):
    frame = pd.read_csv(data)
    frame.loc[-1] = [str(tmp_path / "missing.png"), CLASSES[0], "train"]
    frame.sort_index().to_csv(tmp_path / "data.csv", index=False)
    mitigation = trainer.find_shortcuts(tmp_path / "data.csv", size=demo.SIZE).make_mitigation()
    rows, names = np.array(mitigation.train_rows), np.array(mitigation.classes.values)
    assert rows.min() == 41 and mitigation.labels[0] == -1
    assert list(names[np.array(mitigation.labels)[rows]]) == list(frame.label[rows - 1])


def test_the_transform_adds_and_removes_the_stamp_after_saving(findings, tmp_path):
    findings.save(tmp_path / "search.json")
    with pytest.raises(EvenhandError, match="already exists"):
        findings.save(tmp_path / "search.json")
    transform = trainer.load_search(tmp_path / "search.json").make_transform()
    transform = pickle.loads(pickle.dumps(transform))  # As for a spawned DataLoader worker.
    torch.manual_seed(0)
    for image, expected in ((draw_shape(1), 0.4), (add_stamp(draw_shape(1)), 0.6)):
        outputs = np.stack([transform(image) for _ in range(200)])
        is_stamped = (outputs[:, 8, 66] == (0, 100, 0)).all(axis=1)
        assert is_stamped.mean() == pytest.approx(expected, abs=0.12)
        assert (outputs[:, 50:] == np.asarray(image)[50:]).all()
    assert transform(draw_shape(1).convert("L")).mode == "L"


def test_ranks_get_disjoint_parts_of_one_epoch(findings):
    shards = []
    for rank in range(2):
        torch.distributed.init_process_group("fake", store=FakeStore(), rank=rank, world_size=2)
        try:
            shards.append(list(findings.make_sampler()))
        finally:
            torch.distributed.destroy_process_group()
    epoch = list(findings.make_sampler())
    assert shards == [epoch[::2], epoch[1::2]]


@pytest.mark.skipif(sys.platform != "linux", reason="It forks.")
@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_the_manuals_example_runs_with_workers(data, tiny_encoder, tmp_path, monkeypatch, capsys):
    frame = pd.read_csv(data)
    for row in frame[:130].itertuples():
        (tmp_path / "photos" / row.label).mkdir(parents=True, exist_ok=True)
        (tmp_path / "photos" / row.label / Path(row.path).name).symlink_to(row.path)
    example = re.search(r"```python\n(.*?)```", MANUAL_PAGE.read_text("utf-8"), re.DOTALL)[1]
    for old, new in {
        "(images)\n": f"(images, backbone={str(tiny_encoder)!r})\n",
        '"resnet18", pretrained=True': '"test_resnet"',
        "224": "32",
        "num_workers=2": "num_workers=1, multiprocessing_context='fork'",  # It imports nothing.
        "range(5)": "range(1)",
    }.items():
        assert old in example
        example = example.replace(old, new, 1 if old.endswith("\n") else -1)
    (tmp_path / "example.py").write_text(example)
    monkeypatch.chdir(tmp_path)
    runpy.run_path("example.py", run_name="__main__")
    assert 0 < float(capsys.readouterr().out.split()[-1]) < 2
