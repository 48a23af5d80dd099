"""Checking, repairing and comparing a model that Evenhand did not train."""

import json
from copy import deepcopy
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
import pandas as pd
import pytest
import torch
from helpers import load_portrait, run_cli
from hypothesis import given
from hypothesis import strategies as st
from onnx import numpy_helper
from PIL import Image
from stamps import add_stamp, draw_shape
from torchvision.transforms import CenterCrop, Compose, Resize, ToTensor
from user_models import (
    CLASSES,
    IS_STAMPED,
    LABELS,
    MODULE_OPTIONS,
    ONNX_OPTIONS,
    PREPROCESS,
    ROWS,
    StampReader,
    export_module,
    predict_images,
    write_stamped_colours,
)

import trainer
from trainer.audits.held_out import HeldOutMask
from trainer.audits.input_format import InputFormat
from trainer.audits.model_comparison import AccuracyChange
from trainer.audits.torch_model import ModulePredictor
from trainer.data.imaging.scanning import compute_digest
from trainer.data.sources import demo
from trainer.repair.assessment import RepairAssessment
from trainer.repair.last_layer_fit import fit_last_layer
from trainer.repair.layers import LinearWeights
from trainer.repair.training_set import TrainingSet
from trainer.utils.errors import EvenhandError

pytestmark = [
    pytest.mark.filterwarnings("ignore::DeprecationWarning"),
    pytest.mark.usefixtures("reduced_search", "quick_training", "quick_diagnosis"),
]

ONNX_FLAGS = ["--resize=stretch", "--normalise=0..1", "--classes", *CLASSES]
SEARCH_FLAG = f"--search-size={demo.SIZE}"
NEW_ROWS = np.arange(1000, 1064)
STAMP_NAME = "Mark at the top right"


@pytest.fixture(scope="module")
def data(shared, converted_backbone):
    return write_stamped_colours(shared)


@pytest.fixture(scope="module")
def onnx_file(tmp_path_factory):
    return export_module(StampReader().eval(), tmp_path_factory.mktemp("onnx") / "model.onnx")


@pytest.fixture(scope="module")
def probabilities(data):
    return predict_images(StampReader().eval(), map(Image.open, pd.read_csv(data).path))


def measure_conflicts(predict):
    """Return the accuracy of `predict` on new images, which all conflict with the stamp."""
    labels = NEW_ROWS >> 2 & 1
    images = [draw_shape(row) for row in NEW_ROWS]
    images = [
        image if label else add_stamp(image) for image, label in zip(images, labels, strict=True)
    ]
    return np.mean(predict(torch.stack([PREPROCESS(image) for image in images])) == labels)


def test_every_form_of_a_model_gets_the_same_verdict(data, onnx_file, probabilities):
    module = StampReader().train()
    state = deepcopy(module.state_dict())
    shared = {"classes": CLASSES, "search_size": demo.SIZE, "size": demo.SIZE}
    frame = pd.DataFrame(probabilities[:, ::-1], columns=CLASSES[::-1])
    results = [
        trainer.find_shortcuts(data, **shared, **options)
        for options in (
            {"model": module, "preprocess": PREPROCESS},
            {"model": lambda images: predict_images(StampReader().eval(), images)},
            {"model": onnx_file, "resize": "stretch", "normalise": "0..1"},
            {"predictions": probabilities},
            {"predictions": frame},
        )
    ]
    for result in results:
        assert [(item.number, item.name) for item in result.shortcuts] == [(1, STAMP_NAME)]
        assert list(result.table.prediction) == list(np.array(CLASSES)[IS_STAMPED * 1])
    drops = [result.shortcuts[0].reliance.drop for result in results]
    assert drops[:3] == pytest.approx([drops[0]] * 3, abs=1e-4)
    assert module.training and module.dropout.training
    assert all(torch.equal(state[name], value) for name, value in module.state_dict().items())
    html = results[0]._repr_html_()
    assert STAMP_NAME in html and "<img" in html and "<html" not in html


@pytest.mark.parametrize(("step", "is_reduced"), [(Resize(32), True), (CenterCrop(32), False)])
def test_a_large_photo_is_reduced_only_if_the_input_stays_the_same(step, is_reduced, tmp_path):
    load_portrait().resize((1200, 1200)).save(tmp_path / "large.jpg")
    dataset = SimpleNamespace(paths=[tmp_path / "large.jpg"], value_range=None)
    dataset.digests = [compute_digest(dataset.paths[0].read_bytes())]
    predictor = ModulePredictor(StampReader(), Compose([step, ToTensor()]), InputFormat())
    assert (predictor.load_image(dataset, 0).width < 1200) == is_reduced


def test_size_describes_the_model_and_never_the_search(data, probabilities):
    options = {"predictions": probabilities, "classes": CLASSES, "search_size": demo.SIZE}
    assert trainer.find_shortcuts(data, size=224, **options).preprocessing.size == demo.SIZE


def test_audit_and_stress_take_a_module_and_arrays(data, probabilities, onnx_file):
    expected = np.mean((IS_STAMPED == LABELS)[:20])
    options = {"preprocess": PREPROCESS, "classes": CLASSES}
    frame = pd.read_csv(data)
    shuffled = frame.sample(frac=1, random_state=0)
    by_name = pd.DataFrame(probabilities, frame.path, CLASSES).iloc[::-1]
    for model, source in (
        (StampReader(), data),
        (StampReader(1), data),
        (onnx_file, data),
        (probabilities, data),
        (np.log(probabilities + 1e-9)[:20], data),
        (torch.tensor(probabilities), data),
        (np.array(CLASSES)[probabilities.argmax(axis=1)], data),
        (by_name, data),
        (pd.DataFrame(probabilities[shuffled.index]), shuffled),
        (pd.DataFrame(probabilities, columns=CLASSES).iloc[::-1], shuffled),
    ):
        assert trainer.audit(model, source, **options).accuracy == pytest.approx(expected)
    stress = trainer.stress(StampReader(), data, pictures=30, **MODULE_OPTIONS)
    assert next(edit for edit in stress.edits if edit.shortcut).share > 0.9
    assert "<img" in stress._repr_html_()


@pytest.mark.parametrize(
    ("make_model", "options", "message"),
    [
        (lambda p: p[:100], {}, "100 predictions for 260 rows"),
        (lambda p: p[:, np.argsort(CLASSES)[::-1]], {}, "do not seem to be"),
        (lambda p: np.hstack([p, p]), {}, "4 scores for 2 classes"),
        (lambda p: p * np.inf, {}, "must be finite"),
        (lambda _: StampReader(), {"classes": CLASSES}, "`preprocess`, a function"),
        (lambda _: StampReader(), {"preprocess": PREPROCESS}, "List the classes"),
        (lambda _: StampReader(), {"preprocess": lambda i: i, "classes": CLASSES}, "a tensor"),
        (lambda _: lambda images: "no", {"classes": CLASSES}, "must be an array"),
        (lambda _: {"weight": 1}, {}, "The model is a dict"),
    ],
)
def test_an_unusable_model_gets_a_message(data, probabilities, make_model, options, message):
    with pytest.raises(EvenhandError, match=message), np.errstate(invalid="ignore"):
        trainer.audit(make_model(probabilities), data, **options)


@pytest.mark.parametrize("command", [("audit", "M", "D"), ("find", "D", "--model", "M")])
def test_a_checkpoint_is_refused_with_the_code_that_loads_it(data, tmp_path, command):
    torch.save(StampReader().state_dict(), tmp_path / "model.pt")
    result = run_cli(*({"M": tmp_path / "model.pt", "D": data}.get(a, a) for a in command))
    assert result.returncode == 1 and "pickled checkpoint" in result.stderr
    assert "load_state_dict(torch.load(" in result.stderr


def test_max_reliance_sets_the_exit_code(data, onnx_file):
    flags = ["find", data, "--model", onnx_file, SEARCH_FLAG, *ONNX_FLAGS]
    missed = run_cli(*flags, "--max-reliance=0.2")
    assert missed.returncode == 3 and STAMP_NAME in missed.stderr
    # The colour is the class here, so nothing can measure the reliance on it.
    assert "Too few held-out images conflict with “Colour cast" in missed.stderr
    assert "needs --model" in run_cli("find", data, "--max-reliance=0.2").stderr


@pytest.mark.parametrize(
    ("module", "fine_tune"),
    [(StampReader(), False), (StampReader(1, False), False), (StampReader(), True)],
)
def test_repair_returns_a_module_that_ignores_the_stamp(data, module, fine_tune, monkeypatch):
    monkeypatch.setattr("trainer.repair.fine_tuning._STEP_RANGE", (10, 10))
    module.train().norm.weight.requires_grad_(False)
    state = deepcopy(module.state_dict())
    result = trainer.repair_model(module, data, fine_tune=fine_tune, **MODULE_OPTIONS)
    repaired = result.model

    assert type(repaired) is StampReader and repaired is not module and result.is_improved
    assert repaired.training and not repaired.norm.weight.requires_grad
    assert all(torch.equal(state[name], value) for name, value in module.state_dict().items())
    changed = {n.split(".")[0] for n, v in repaired.state_dict().items() if not v.equal(state[n])}
    assert changed == ({"head", "norm"} if fine_tune else {"head"})
    for model, low, high in ((module, 0, 0.05), (repaired, 0.9, 1)):
        padded = torch.nn.Sequential(
            model.eval(), torch.nn.ZeroPad1d((2 - model.head.out_features, 0))
        )
        assert low <= measure_conflicts(lambda x, m=padded: m(x).argmax(dim=1).numpy()) <= high
    assert result.assessment.overall.before == pytest.approx(np.mean((IS_STAMPED == LABELS)[:40]))
    assert "Now right" in result._repr_html_()
    # Only four real held-out images conflict with the stamp.
    assert "may be no better" in result.verdict and result.to_json()["worst_group"]["after"] is None


def test_repair_keeps_an_onnx_graph_and_diff_shows_the_change(data, onnx_file, tmp_path):
    out, original = tmp_path / "repaired.onnx", onnx_file.read_bytes()
    command = ["repair", onnx_file, data, "--out", out, "--json", SEARCH_FLAG, *ONNX_FLAGS]
    assert json.loads(run_cli(*command).stdout)["path"] == str(out)
    assert onnx_file.read_bytes() == original
    before, after = (onnx.load(path).graph for path in (onnx_file, out))
    assert (before.node, before.input, before.output) == (after.node, after.input, after.output)
    pairs = zip(before.initializer, after.initializer, strict=True)
    changed = [
        a.name for a, b in pairs if (numpy_helper.to_array(a) != numpy_helper.to_array(b)).any()
    ]
    assert changed == ["head.weight", "head.bias"]
    session = onnxruntime.InferenceSession(out, providers=["CPUExecutionProvider"])
    assert measure_conflicts(lambda x: session.run(None, {"image": x.numpy()})[0].argmax(1)) > 0.9
    for target in (out, onnx_file):
        command[4] = target
        assert "already exists" in run_cli(*command).stderr

    # A repaired model has nothing left to gain.
    again = tmp_path / "again.onnx"
    result = run_cli("repair", out, data, "--out", again, SEARCH_FLAG, *ONNX_FLAGS)
    assert "No gain was shown" in result.stdout and not again.exists()

    table = pd.read_csv(data).assign(stamp=np.where(IS_STAMPED, "yes", "no"))
    table.to_csv(tmp_path / "data.csv", index=False)
    flags = [tmp_path / "data.csv", "--target=label", "--bias=stamp", *ONNX_FLAGS]
    assert run_cli("diff", onnx_file, out, *flags, "--max-regression=0.3").returncode == 0
    worse = run_cli("diff", out, onnx_file, *flags, "--max-regression=0.3")
    assert worse.returncode == 3 and "drops by 1," in worse.stderr


def test_without_a_transform_training_conflicts_show_the_gain(data, monkeypatch):
    monkeypatch.setattr("trainer.repair.views.ViewSource.list_counterfactuals", lambda *_: [])
    is_conflicting = IS_STAMPED != LABELS
    # One held-out conflict cannot show a gain.
    held_out = np.flatnonzero((ROWS < 40) & (~is_conflicting | (ROWS == 0)))
    get_mask = lambda _, dataset: HeldOutMask(np.isin(dataset.rows, held_out), True)  # noqa: E731
    monkeypatch.setattr("trainer.audits.held_out.HeldOutSet.get_mask", get_mask)
    result = trainer.repair_model(StampReader(), data, **MODULE_OPTIONS)
    assert result.is_improved and "too few of those are held out to say" in result.verdict
    assert result.to_json()["worst_group"] == {"before": None, "after": None}
    assert list(result.table.image_count) == [len(held_out), 1 + is_conflicting[40:].sum()]


def test_a_repair_is_not_measured_on_copies_of_training_images(data):
    train = pd.read_csv(data).query("split == 'train'")
    table = pd.concat([train, train[:8].assign(split="test")])
    with pytest.raises(EvenhandError, match=r"No image is held out.* 8 of 8 images are training"):
        trainer.repair_model(StampReader(), table, **MODULE_OPTIONS)


def test_rejected_fine_tuning_falls_back_on_the_last_layer(data, monkeypatch):
    def undo_refit(predictor, *_):
        predictor.module.load_state_dict(predictor.original.state_dict())

    monkeypatch.setattr("trainer.repair.fine_tuning.fine_tune_module", undo_refit)
    result = trainer.repair_model(StampReader(), data, fine_tune=True, **MODULE_OPTIONS)
    assert result.is_improved and "only the last layer was changed" in result.cautions[-1]


def test_a_layer_with_more_features_than_images_is_fitted_in_their_span():
    generator, labels = np.random.default_rng(0), np.arange(400) % 2
    features = generator.standard_normal((400, 20_000), np.float32) + 0.2 * labels[:, None]
    data = TrainingSet([], np.eye(2)[labels[:200]], np.full(200, 1 / 200), np.arange(200))
    fitted = fit_last_layer(features[:200], data, LinearWeights(np.zeros((20_000, 2)), np.zeros(2)))
    assert ((features[200:] @ fitted.matrix + fitted.bias).argmax(axis=1) == labels[200:]).all()


def test_repair_without_a_shortcut_leaves_the_weights(data):
    module = StampReader()
    result = trainer.repair_model(module, data, rejected=[1], **MODULE_OPTIONS)
    assert not result.is_improved and result.path is None and result.table.empty
    assert result.model is not module and result.model.head.weight.equal(module.head.weight)


def test_repair_refuses_what_it_cannot_do(data, onnx_file, tmp_path):
    headless = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.AdaptiveAvgPool1d(2))
    for model, options, message in (
        (lambda images: images, {}, "no weights"),
        ("smiling/vanilla", {}, "Evenhand trained this model"),
        (onnx_file, {"fine_tune": True, **ONNX_OPTIONS}, "cannot be fine-tuned"),
        (headless, MODULE_OPTIONS, "no last layer"),
        (StampReader(), {"out": tmp_path / "m.pt", **MODULE_OPTIONS}, "cannot be saved"),
        (StampReader(3), MODULE_OPTIONS | {"classes": [*CLASSES, "x"]}, "all 3 classes"),
    ):
        with pytest.raises(EvenhandError, match=message):
            trainer.repair_model(model, data, **options)


def make_change(fixed, broken, correct=0, wrong=0):
    before = np.repeat([False, True, True, False], [fixed, broken, correct, wrong])
    after = np.repeat([True, False, True, False], [fixed, broken, correct, wrong])
    return AccuracyChange.measure("", before, after)


@pytest.mark.parametrize(
    ("conflicting", "real", "aligned", "reason"),
    [
        ((60, 0, 20, 20), (3, 0), (0, 10, 90), ""),
        ((2, 0, 50, 48), (2, 0), (0, 0, 100), "no clear gain"),
        ((60, 0, 20, 20), (1, 3), (0, 10, 90), "real images"),
        ((60, 0, 20, 20), (3, 0), (0, 90, 10), "from 20% to 10%"),
    ],
)
def test_a_repair_is_kept_only_for_a_gain(conflicting, real, aligned, reason):
    conflicting, real, aligned = (make_change(*counts) for counts in (conflicting, real, aligned))
    actual = RepairAssessment(aligned, conflicting, real, None, [aligned], [], []).rejection_reason
    assert reason in actual and bool(actual) == bool(reason)


@given(st.integers(0, 40), st.integers(0, 40), st.integers(1, 200))
def test_a_paired_interval_covers_its_change_and_is_antisymmetric(fixed, broken, correct):
    change, reverse = make_change(fixed, broken, correct), make_change(broken, fixed, correct)
    assert -1 <= change.interval[0] < change.change < change.interval[1] <= 1
    assert change.interval == pytest.approx((-reverse.interval[1], -reverse.interval[0]))


def test_compare_models_groups_by_the_findings_without_bias_labels(data):
    frame = pd.read_csv(data)
    perfect = np.eye(2)[LABELS]
    options = {"preprocess": PREPROCESS, "classes": CLASSES, "search_size": demo.SIZE}
    result = trainer.compare_models(perfect, StampReader(), frame, **options)
    conflicts = ROWS[(IS_STAMPED != LABELS) & (ROWS < 20)]
    assert sorted(result.changed_images.path) == sorted(frame.path[conflicts])
    assert result.overall.change == pytest.approx(-len(conflicts) / 20)
    assert STAMP_NAME in result.groups[0].name and result.groups[0].change == -1
    assert "Now wrong" in result._repr_html_()


def test_a_limit_is_missed_if_no_image_conflicts_with_the_bias(data):
    frame, perfect = pd.read_csv(data).assign(site=np.where(LABELS, "a", "b")), np.eye(2)[LABELS]
    options = {"target": "label", "biases": ["site"], "classes": CLASSES}
    (message,) = trainer.compare_models(perfect, perfect, frame, **options).find_missed_limits(1)
    assert "No image conflicts with 'site'" in message


@pytest.mark.parametrize("library", ["timm", "transformers"])
def test_a_saved_classifier_is_read_with_its_own_preprocessing(data, tmp_path, library):
    from trainer.api.predictors import open_predictor
    from trainer.audits.pretrained import save_module

    torch.manual_seed(0)
    images = [Image.open(path) for path in pd.read_csv(data).path[:20]]
    if library == "timm":
        import timm

        module = timm.create_model("test_resnet", num_classes=2).eval()
        timm.models.save_for_hf(module, tmp_path / "m", {"label_names": CLASSES}, None, True)
        transform = timm.data.create_transform(**timm.data.resolve_model_data_config(module))
        scores = module(torch.stack([transform(image) for image in images]))
    else:
        from transformers import ViTConfig, ViTForImageClassification, ViTImageProcessor

        sizes = {"hidden_size": 8, "intermediate_size": 8, "image_size": 32}
        layers = {"num_hidden_layers": 1, "num_attention_heads": 1}
        config = ViTConfig(**sizes, **layers, id2label=dict(enumerate(CLASSES)))
        module = ViTForImageClassification(config).eval()
        processor = ViTImageProcessor(size={"height": 32, "width": 32})
        for part in (module, processor):
            part.save_pretrained(tmp_path / "m")
        scores = module(**processor(images, return_tensors="pt")).logits
    metrics = json.loads(run_cli("audit", tmp_path / "m", data, "--json").stdout)
    assert metrics["accuracy"] == pytest.approx(np.mean(scores.argmax(1).numpy() == LABELS[:20]))

    first, _ = open_predictor(tmp_path / "m", (), None, {})
    save_module(first.original, first, tmp_path / "copy")
    copy, _ = open_predictor(tmp_path / "copy", (), None, {})
    actual = copy.run_module([copy.preprocess_image(image) for image in images])
    assert torch.allclose(actual, scores, atol=1e-5) and list(copy.class_names) == CLASSES
