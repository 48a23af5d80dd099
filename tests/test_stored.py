"""What users stored with a release opens whole in every later one."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from PIL import Image

import trainer
from trainer.audit_jobs.results import read_result
from trainer.experiments import result
from trainer.metrics.measures import compute_metrics
from trainer.models.assessments import assess_models
from trainer.models.collection import ModelCollection
from trainer.models.recommendation import recommend_model
from trainer.runs import audits, store

FORMAT_4 = Path(__file__).with_name("stored") / "4"


@pytest.mark.parametrize(
    "stored", sorted(Path(__file__).with_name("stored").iterdir()), ids=lambda p: p.name
)
def test_a_stored_home_opens_with_the_same_predictions(stored, home):
    shutil.copytree(stored, home, dirs_exist_ok=True)
    (run,) = store.list_runs()
    assert (run.read_state().status, run.read_state().curves[9].epoch) == ("done", 10)
    (method,) = run.read_record().config.methods
    assert method == ("echo-pd" if stored.name in ("2", "3", "4") else "active-pd")

    model = trainer.load_model(f"{run.name}/{method}")
    (actual,) = trainer.predict(model, home / "picture.png")
    expected = json.loads((home / "answer.json").read_text())
    for new, old in zip([actual, *actual["swaps"]], [expected, *expected["swaps"]], strict=True):
        assert new["probabilities"] == pytest.approx(old["probabilities"], abs=1e-3)
        assert new.get("proxy") == old.get("proxy")
    assert recommend_model(ModelCollection({method: model})).method == method
    trainer.report({method: model}, home / "report.html")
    card = model.card
    # That one is 0.4.0's, on a toy backbone, and was kept though validation showed no gain.
    assert card.is_fine_tuned == (stored.name == "3-fine-tuned")
    measured = compute_metrics(model.scores, card.target, card.biases, card.train_counts)
    if card.inferred_groups:
        measured = assess_models(ModelCollection({method: model}))[method].metrics
    for new, old in zip(measured.groups, card.metrics.groups, strict=True):
        assert (new.name, new.count, new.accuracy) == (old.name, old.count, old.accuracy)


def test_a_stored_result_opens(home):
    shutil.copytree(Path(__file__).with_name("stored") / "1", home, dirs_exist_ok=True)
    (directory,) = result.list_finished().values()
    assert [row["Class balancing"] for row in result.load_result(directory).table] == ["off", "on"]


def test_a_stored_audit_opens(home):
    shutil.copytree(FORMAT_4 / "audits", home / "audits")
    (audit,) = audits.list_audits()
    assert (audit.title, audit.read_state().status) == ("m.onnx, shortcuts (audit 1)", "done")
    stored = read_result(audit)
    assert stored.has_reliance and stored.findings[0].name == "Mark at the top right"
    assert stored.outline.to_outline().sections[0].strips()[0].images[0].ndim == 3


def test_a_saved_search_gives_the_same_parts():
    mitigation = trainer.load_search(FORMAT_4 / "search.json")
    assert list(mitigation.make_sampler())[:4] == [105, 93, 247, 167]
    # Row 40 is aligned, with offsets of -1.616 and -0.222.
    loss = mitigation.make_loss()(torch.zeros(1, 2), torch.tensor([1]), torch.tensor([40]))
    assert loss.item() == pytest.approx(0.2216, abs=1e-3)
    image, transform = Image.open(FORMAT_4 / "picture.png"), mitigation.make_transform()
    assert any(transform(image).tobytes() != image.tobytes() for _ in range(40))


def test_a_stored_model_of_a_sample_opens(converted_backbone):
    model = trainer.load_model(FORMAT_4 / "sampled" / "echo-pd")
    (actual,) = trainer.predict(model, FORMAT_4 / "picture.png")
    assert actual["probabilities"]["square"] == pytest.approx(0.8912, abs=1e-3)
    assert model.training_index.unsampled_count == 192
    assert model.card.search.sampled_fraction == pytest.approx(1 / 3)
