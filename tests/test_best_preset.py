"""The best preset: unit tests on synthetic features, and one end-to-end run."""

import math
import re

import numpy as np
import onnxruntime
import pytest
import torch
from helpers import QUICK, load_test_dataset, read_csv, run_fit_stages, write_csv
from tiny import make_method, make_samples
from torch.nn.functional import one_hot

import trainer
from trainer.encoders import runtime
from trainer.encoders.base import BackboneCard
from trainer.encoders.networks import PixelEncoder, TunableBackbone, export_graph
from trainer.methods.classifier import ClassifierHead
from trainer.metrics.selection import CandidateResult, get_selected
from trainer.models.config import TrainConfig
from trainer.reports import summary
from trainer.training import distributed, duration_estimate, fine_tuning, head_refit, loop, plan
from trainer.training.best_preset import FineTuner
from trainer.training.pipeline import Pipeline
from trainer.utils.errors import EvenhandError
from trainer.utils.progress import SILENT, Progress

OPTIONS = {"target": "shape", "biases": ["background"], "preset": "best", "size": 56}
SETTINGS = QUICK["settings"] | {"fine_tune_steps": 5}


def make_config(**options):
    return TrainConfig(**{"data": "demo", "preset": "best"} | options)


def test_proxy_methods_are_fine_tuned_or_else_all_supported_methods():
    default = make_config()
    assert default.fine_tuned_methods == ["active-pd", "echo-pd"]
    without_proxies = make_config(methods=["vanilla", "echoes", "lff"])
    assert without_proxies.fine_tuned_methods == ["vanilla", "echoes"]
    assert make_config(preset="stable").fine_tuned_methods == []
    for method in default.default_methods:  # A card's command must reproduce its model.
        assert default.make_card_config(method).get_settings(method) == default.get_settings(method)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mode": "full"}, "for fast mode"),
        ({"backbone": "encoder.onnx"}, "cannot fine-tune an ONNX"),
        ({"methods": ["lff"]}, "can only fine-tune"),
        ({"preset": "stable", "settings": {"fine_tune_steps": 9}}, "no setting 'fine_tune_steps'"),
    ],
)
def test_an_unsupported_config_fails_validation(options, message):
    with pytest.raises(EvenhandError, match=message):
        make_config(**options).check()


@pytest.mark.parametrize(("image_count", "draw_count"), [(800, 1600), (80_000, 300 * 32)])
def test_the_schedule_has_at_most_two_passes(image_count, draw_count):
    schedule = plan.get_fine_tuning_schedule({"fine_tune_steps": 300}, image_count)
    assert math.prod(schedule.values()) == draw_count


def test_resampling_replaces_half_of_the_logit_offsets():
    labels, biases = [0] * 45 + [1] * 45, [[0]] * 40 + [[1]] * 5 + [[0]] * 5 + [[1]] * 40
    method = make_method("logit-adjust", make_samples(labels, biases))
    weights, offsets = fine_tuning.compute_sampling_correction(method)
    odds = 40.5 / 5.5
    assert weights[40] / weights[0] == pytest.approx(odds**0.5)
    expected = [-math.log(odds) / 2, math.log(odds) / 2]
    assert offsets[[0, 40]].diff().ravel().tolist() == pytest.approx(expected, abs=1e-3)


def test_the_learning_rate_has_warmup_and_cosine_decay():
    settings = fine_tuning.get_loop_settings({"fine_tune_rate": 0.2}, {"steps_per_epoch": 1})
    rates = [loop.get_learning_rate(settings, epoch, 60) for epoch in (0, 20, 30)]
    assert rates == pytest.approx([1 / 6, 0.75, 0.5])


def make_biased_samples(count, skew, seed):
    """Return samples with two features: the class with noise, and the bias."""
    rng = np.random.default_rng(seed)
    labels = np.arange(count) % 2
    biases = labels ^ (rng.random(count) > skew)
    noise = rng.normal(0, (0.7, 0.05), (count, 2))
    return make_samples(labels, biases[:, None], 2 * np.column_stack([labels, biases]) - 1 + noise)


def make_biased_head(hidden_units=0):
    """Return a head with equal weights on the class feature and the bias feature."""
    head = ClassifierHead(2, 2, hidden_units)
    with torch.no_grad():
        head.weight[:, :2] = torch.tensor([-1.0, 1.0])
        head.hidden_output.normal_(0, 0.1)
    return head


@pytest.mark.parametrize(
    ("skew", "is_labelled", "hidden_units"),
    [(0.5, True, 0), (0.9, True, 0), (0.5, False, 0), (0.5, True, 3)],
)
def test_the_refit_removes_reliance_on_a_bias(skew, is_labelled, hidden_units):
    """The validation split must have bias labels or be balanced."""
    with distributed.fork_rng(0):
        head = make_biased_head(hidden_units)
    val, test = make_biased_samples(1000, skew, 1), make_biased_samples(4000, 0.5, 2)
    assert test.compute_group_accuracies(head).min() < 0.55
    held_out = head_refit.refit_head(head, val if is_labelled else val.drop_bias_labels())
    # The first feature alone is correct where the noise is under 1: Φ(1 / 0.7) = 92%.
    assert test.compute_group_accuracies(head).min() > 0.87
    assert (held_out.argmax(dim=1) == val.labels).float().mean() == pytest.approx(0.92, abs=0.03)
    assert (held_out - val.compute_outputs(head)).abs().mean() < 0.1


def test_the_refit_is_skipped_with_too_few_conflicting_images():
    head = make_biased_head()
    head_refit.refit_head(head, make_biased_samples(200, 0.99, 1))
    assert head.weight.equal(make_biased_head().weight)


def test_the_refit_returns_out_of_fold_predictions():
    noise = np.random.default_rng(0).normal(size=(200, 384))
    val = make_samples(np.arange(200) % 2, inputs=noise).drop_bias_labels()
    head = ClassifierHead(384, 2)
    torch.nn.init.zeros_(head.weight)
    held_out = head_refit.refit_head(head, val)
    assert val.compute_group_accuracies(head).mean() > 0.85
    assert (held_out.argmax(dim=1) == val.labels).float().mean() == pytest.approx(0.5, abs=0.1)


def test_a_tunable_convolutional_backbone_matches_its_graph():
    card = BackboneCard(name="timm/test_resnet", revision="", features="", pretrained=False)
    encoder = PixelEncoder(card, 128)
    pixels = np.random.default_rng(0).integers(0, 256, (3, 128, 128, 3), np.uint8)
    embeddings = TunableBackbone(encoder).train()(torch.from_numpy(pixels))
    expected = runtime.encode(runtime.open_session(export_graph(encoder)), pixels)
    assert embeddings.requires_grad
    assert embeddings.detach().numpy() == pytest.approx(expected, abs=1e-4)


def make_fine_tuner(data, method="logit-adjust"):
    config = TrainConfig(data=str(data), methods=[method], settings=SETTINGS, **OPTIONS)
    model_trainer, selection = run_fit_stages(config, method)
    return FineTuner(model_trainer, config, method, selection, None)


def is_tuned_selected(tuner, predictions):
    table, _ = tuner.compare_with_frozen(predictions)
    return get_selected(table).name == "tuned"


def test_the_frozen_model_is_kept_unless_validation_shows_a_gain(shapes, converted_backbone):
    tuner = make_fine_tuner(shapes)
    network = tuner.frozen.method.network
    assert not is_tuned_selected(tuner, tuner.val.predict(network))
    labels, biases = [0] * 70 + [1] * 70, ([[0]] * 35 + [[1]] * 35) * 2
    signs = 2 * torch.tensor(labels) - 1
    signs[0] = 1  # The frozen model's only error.
    direction = network.head.weight.detach().diff()[:, 0]
    val = make_samples(labels, biases, 1e3 * signs[:, None] * direction)
    # A gain of one image counts with 35 images per group, but not with 5.
    for rows, expected in ((torch.arange(140), True), (torch.arange(0, 140, 7), False)):
        tuner.val = val.take(rows)
        assert is_tuned_selected(tuner, tuner.val.labels) == expected


def test_fine_tuning_is_skipped_without_conflicting_validation_images(
    shapes, converted_backbone, tmp_path
):
    header, *rows = read_csv(shapes)
    aligned = {("disc", "stripes"), ("square", "dots")}
    rows = [
        [shapes.parent / path, *cells, split]
        for path, *cells, split in rows
        if split != "val" or tuple(cells[:2]) in aligned
    ]
    tuner = make_fine_tuner(write_csv(tmp_path / "skewed.csv", [header, *rows]))
    selection, exported = tuner.run(tmp_path / "state.pt", tmp_path)
    assert "not fine-tuned: no validation image conflicts with a bias" in selection.description
    assert (exported.is_fine_tuned, exported.encoder_path) == (False, None)


class RecordingProgress(Progress):
    def __init__(self):
        self.lines = []

    def log_info(self, text):
        self.lines.append(text)

    def start_stage(self, name, total):
        self.lines.append(name)


def test_a_fine_tuned_model_serves_evaluates_and_exports(
    shapes, converted_backbone, tmp_path, monkeypatch
):
    table = [CandidateResult(name="tuned", is_selected=True)]
    monkeypatch.setattr(FineTuner, "compare_with_frozen", lambda *_: (table, "it is a test"))
    monkeypatch.setattr(duration_estimate, "_time_training_in_subprocess", lambda _: 0.01)
    monkeypatch.setattr(head_refit, "refit_head", lambda head, val: 9.0 * one_hot(1 - val.labels))
    progress, methods = RecordingProgress(), ["vanilla", "active-pd"]
    settings = SETTINGS | {"edit_weight": 0, "hidden_units": 32}
    options = OPTIONS | {"methods": methods, "settings": settings, "progress": progress}
    models = trainer.train(shapes, **options, out=tmp_path / "out")
    early_log = "\n".join(progress.lines[: progress.lines.index("Training Vanilla")])
    assert re.search(r"This will take about \d+ (s|min) on this machine.", early_log)
    vanilla, model = (models[name] for name in methods)
    assert (vanilla.card.preset, vanilla.card.is_fine_tuned) == ("stable", False)
    assert (model.card.preset, model.card.is_fine_tuned) == ("best", True)
    assert model.card.validation.accuracy == 0  # From the mocked out-of-fold predictions.
    cards = (vanilla.card, model.card, model.card.model_copy(update={"is_fine_tuned": False}))
    roles = [summary.describe_role(card).partition("; ")[2] for card in cards]
    assert roles == ["", "fine-tuned", "the fast model was kept"]
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == sorted(methods)

    image = load_test_dataset(shapes, target="shape").paths[0]
    pixels = np.array(model.card.preprocessing.extract_crops(image.read_bytes()))
    frozen = vanilla.encoder.encode(pixels)
    untrained = TunableBackbone(PixelEncoder(vanilla.card.backbone, 56))(torch.tensor(pixels))
    assert untrained.detach().numpy() == pytest.approx(frozen, abs=5e-3)
    assert model.encoder.encode(pixels) != pytest.approx(frozen, abs=5e-3)
    assert trainer.evaluate(model, shapes).groups == model.card.metrics.groups
    path = tmp_path / "model.onnx"
    trainer.export(model, path)
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    (record,) = trainer.predict(model, image)
    expected = list(record["probabilities"].values())
    assert session.run(None, {"image": pixels})[0][0] == pytest.approx(expected, abs=1e-4)
    assert len(record["swaps"]) == 2
    trainer.report(models, tmp_path / "report.html")
    assert "backbone was fine-tuned for Active PD" in (tmp_path / "report.html").read_text("utf-8")


@pytest.mark.parametrize(
    ("overrides", "expected"), [({}, True), ({"bf16": 0}, False), ({"bf16": 1}, True)]
)
def test_bf16_applies_to_fine_tuning(overrides, expected, monkeypatch):
    monkeypatch.setattr(distributed, "has_bf16", lambda device: True)
    original = make_config(settings=overrides)
    for config in (original, original.make_card_config("echo-pd")):
        settings = config.get_settings("echo-pd")
        assert distributed.should_train_in_bf16(settings, torch.device("cpu")) == expected


def test_the_duration_estimate_excludes_cached_embeddings(shapes, home, monkeypatch):
    monkeypatch.setattr(duration_estimate, "_time_training_in_subprocess", lambda _: 0)
    monkeypatch.setattr(duration_estimate, "_time_encoding", lambda _: 1)
    config = TrainConfig(data=str(shapes), methods=["vanilla"], **OPTIONS)
    pipeline = Pipeline(SILENT)
    configs = pipeline.resolve_configs(config)
    arguments = (configs, pipeline.load_dataset(config), pipeline.load_encoder(config))
    cold_seconds = duration_estimate.estimate_seconds(*arguments)
    pipeline.compute_features(config, configs["vanilla"])
    assert cold_seconds - duration_estimate.estimate_seconds(*arguments) == 144  # 1 s per image.
