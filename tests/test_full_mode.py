import json
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from helpers import QUICK_FLAGS, SHAPE_FLAGS, run_fit_stages
from PIL import Image
from tiny import make_method, make_samples

import trainer
from trainer.encoders import networks
from trainer.encoders.base import BackboneCard
from trainer.encoders.networks import PixelEncoder
from trainer.methods.classifier import Classifier
from trainer.methods.echoes import Echoes
from trainer.models.config import TrainConfig
from trainer.training import distributed, duration_estimate, loop
from trainer.training.pipeline import Pipeline
from trainer.utils.errors import EvenhandError
from trainer.utils.progress import SILENT, Progress

SMALL = {"network": "timm/test_resnet", "pretrained": False, "size": 32}
OPTIONS = {"target": "colour", "biases": ["background"]}


def resolve_configs(shapes, **options):
    config = TrainConfig(data=str(shapes), **OPTIONS, **options)
    return list(Pipeline(SILENT).resolve_configs(config).values())


def test_the_paper_preset_has_the_echoes_papers_settings(shapes):
    (resolved,) = resolve_configs(shapes, preset="paper", methods=["echoes"])
    assert (resolved.backbone.name, resolved.backbone.pretrained) == ("torchvision/resnet18", False)
    assert (resolved.preprocessing.size, resolved.variants) == (224, [{}])
    paper = {"epochs": 100, "batch_size": 256, "alpha": 0.5, "lambda": 1000, "t_error": 0.5}
    assert resolved.settings.items() >= (paper | {"steps_per_epoch": 0, "weight_cap": 0}).items()
    method = make_method("echoes", make_samples([0, 1]), "paper")
    rates = [loop.get_learning_rate(method.settings, epoch, 100) for epoch in (0, 9.9, 10, 25)]
    assert rates == pytest.approx([3e-4, 3e-4, 3e-4 * 0.65, 3e-4 * 0.65**2])
    first_groups = [g for g in method.optimiser.param_groups if any(p.numel() for p in g["params"])]
    assert {(group["weight_decay"], group.get("speed", 1)) for group in first_groups} == {(1e-4, 1)}


def test_echo_pd_trains_a_whole_network_on_what_the_frozen_backbone_finds(demo_models):
    config = TrainConfig(
        data="demo", biases=(), methods=["echo-pd"], settings={"epochs": 1}, **SMALL
    )
    method = run_fit_stages(config, "echo-pd")[1].method
    assert method.data.has_images
    assert (
        method.data.bias_labels.numpy()
        == demo_models["echo-pd"].get_assignments("train").attribute_values
    ).all()
    assert method.network.head.proxy_weight.any()


def test_training_from_scratch_needs_no_backbone_by_default(shapes):
    assert "echo-pd" not in [resolved.method for resolved in resolve_configs(shapes, **SMALL)]
    assert "echo-pd" in [resolved.method for resolved in resolve_configs(shapes, mode="full")]


def test_only_the_last_layers_train_and_bf16_is_used_if_supported(shapes, monkeypatch, tmp_path):
    monkeypatch.setattr(distributed, "has_bf16", lambda device: True)
    settings = {"epochs": 1, "trained_share": 0.3}
    config = TrainConfig(
        data=str(shapes), methods=["vanilla"], settings=settings, **OPTIONS, **SMALL
    )
    dtypes = set()
    with torch.nn.modules.module.register_module_forward_hook(
        lambda module, _, out: (
            dtypes.add(out.dtype) if isinstance(module, torch.nn.Conv2d) else None
        )
    ):
        model_trainer, selection = run_fit_stages(config, "vanilla")
    network = selection.method.network
    assert torch.bfloat16 in dtypes
    first, *_, last = (layer.grad for layer in network.encoder.parameters())
    assert (first, last.isfinite().all()) == (None, True)
    # The export raises if the graph's outputs differ from float32 PyTorch's.
    assert model_trainer.export(network, tmp_path).encoder_path.exists()


def test_the_proxies_fit_the_skew_before_the_first_step():
    labels = [0] * 100 + [1] * 100
    data = make_samples(labels, [[0]] * 90 + [[1]] * 10 + [[0]] * 10 + [[1]] * 90)
    method = make_method("active-pd", data, "full")
    method.start()
    probabilities = method.correction().offsets.softmax(dim=1)[:, 0]
    assert probabilities[[0, 199]].tolist() == pytest.approx([0.9, 0.1], abs=0.01)
    paper_method = make_method("active-pd", data, "paper")
    paper_method.start()
    assert not paper_method.network.head.proxy_weight.any()


def test_echoes_fits_its_biased_model_on_a_pretrained_networks_frozen_features():
    labels = torch.arange(200) % 2
    is_conflicting = torch.arange(200) < 10
    pixels = (
        (255 * (labels ^ is_conflicting)).to(torch.uint8)[:, None, None, None].repeat(1, 2, 2, 3)
    )
    data = replace(make_samples(labels), inputs=pixels.float())
    settings = TrainConfig(data="demo", mode="full").get_settings("echoes")
    method = Echoes(data, settings, lambda **_: Classifier(torch.nn.Flatten(), 12, 2))
    method.start()
    # The cap at a flagged fraction of 5%.
    ratio = method.target_weights[0] / method.target_weights[-2]
    assert (ratio, method.target_weights[10:].std()) == pytest.approx(
        (3 * 0.95**3 / 0.05, 0), abs=0.01
    )
    assert TrainConfig(data="demo", pretrained=False).get_settings("echoes")["rounds"] == 0


def test_a_gpu_spends_a_thirtieth_of_its_time_on_checkpoints_at_most():
    assert loop.get_next_save_time(100, 100.5, torch.device("cuda")) == 115.5
    assert loop.get_next_save_time(100, 100.5, torch.device("cpu")) <= 100.5


class EpochRecorder(Progress):
    def __init__(self, interrupt_after=None):
        self.interrupt_after = interrupt_after
        self.epochs = []

    def record_curve_point(self, point):
        self.epochs.append(point.epoch)
        if len(self.epochs) == self.interrupt_after:
            raise KeyboardInterrupt


def test_a_resumed_run_gives_the_same_model_which_serves_and_exports(shapes, tmp_path):
    settings = {"epochs": 6, "batch_size": 16, "learning_rate": 0.003}
    options = OPTIONS | SMALL | {"methods": ["active-pd"], "settings": settings}
    uninterrupted = trainer.train(shapes, out=tmp_path / "uninterrupted", **options)["active-pd"]
    with pytest.raises(KeyboardInterrupt):
        trainer.train(shapes, out=tmp_path / "resumed", progress=EpochRecorder(2), **options)
    recorder = EpochRecorder()
    model = trainer.train(shapes, out=tmp_path / "resumed", progress=recorder, **options)[
        "active-pd"
    ]
    assert recorder.epochs == [3, 4, 5, 6]
    assert [path.name for path in (tmp_path / "resumed").iterdir()] == ["active-pd"]
    assert (model.card, model.head.graph) == (uninterrupted.card, uninterrupted.head.graph)
    assert model.card.metrics.accuracy > 0.85

    assert trainer.evaluate(model, shapes).groups == model.card.metrics.groups
    image_path = shapes.parent / "images/1.png"
    trainer.export(model, tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(
        tmp_path / "model.onnx", providers=["CPUExecutionProvider"]
    )
    exported = session.run(
        None, {"image": np.asarray(Image.open(image_path).resize((32, 32)))[None]}
    )
    (record,) = trainer.predict(model, image_path)
    assert exported[0][0] == pytest.approx(list(record["probabilities"].values()), abs=1e-4)
    assert len(record["swaps"]) == 2


@pytest.mark.parametrize(
    ("name", "width"),
    [
        ("torchvision/resnet18", 512),
        ("torchvision/mobilenet_v3_small", 1024),
        ("timm/test_vit", 64),
    ],
)
def test_torchvision_and_timm_networks_are_loaded_without_a_classifier(name, width):
    card = BackboneCard(name=name, revision="", features="", pretrained=False)
    assert PixelEncoder(card, 64).width == width


def test_a_mistyped_network_is_named_before_training(shapes, tmp_path):
    with pytest.raises(EvenhandError, match="Is it torchvision/resnet18"):
        trainer.train(shapes, network="torchvision/resnet-18", out=tmp_path, **OPTIONS)
    with pytest.raises(EvenhandError, match="timm has no network"):
        duration_estimate.estimate_seconds({"vanilla": resolve_configs(shapes, network="magic")[0]})


def test_two_torchrun_processes_match_one_and_publish_once(shapes, shape_models, home, tmp_path):
    """Both modes share one launch, whose imports take longer than the training."""
    from save_method_state import train_methods

    train = ["train", str(shapes), *SHAPE_FLAGS]
    full_flags = ["--network=timm/test_resnet", "--from-scratch", "--size=32", "--set=epochs=1"]
    commands = [
        [*train, *full_flags, "--method=echoes", f"--out={tmp_path / 'full'}"],
        [*train, *QUICK_FLAGS, "--method=vanilla", f"--out={tmp_path / 'fast'}"],
    ]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    torchrun += ["--local-addr=127.0.0.1", "--nproc-per-node=2"]
    script = [Path(__file__).with_name("save_method_state.py"), shapes, tmp_path]
    result = subprocess.run(
        [*torchrun, *script, json.dumps(commands)], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr[-3000:]
    assert result.stdout.count("What to do next") == len(commands), result.stdout

    # In full mode, each rank ends with the state of a single process.
    assert trainer.load_model(tmp_path / "full/echoes").card.metrics.count == 32
    expected = train_methods(shapes)
    assert len(expected["echoes"]["biased_weights"].unique()) > 1
    assert expected["group-dro"]["log_q"].std() > 0.01
    for rank in range(2):
        actual = torch.load(tmp_path / f"{rank}.pt", weights_only=True)
        assert actual["echoes"]["biased_weights"].equal(expected["echoes"]["biased_weights"])
        torch.testing.assert_close(actual, expected, atol=2e-3, rtol=1e-3)

    # In fast mode, each rank embeds half of the 144 images.
    assert set(re.findall(r"Computing features.*? \d+/(\d+)", result.stderr)) == {"72"}
    accuracy = trainer.load_model(tmp_path / "fast/vanilla").card.metrics.accuracy
    assert accuracy == pytest.approx(shape_models["vanilla"].card.metrics.accuracy, abs=0.07)


@pytest.mark.parametrize(
    ("network", "pretrained", "settings", "rate"),
    [
        ("test_vit", True, {}, 1e-5),
        ("test_vit", False, {}, 3e-4),
        ("test_resnet", True, {}, 3e-4),
        ("test_vit", True, {"learning_rate": 2e-5}, 2e-5),
    ],
)
def test_only_a_pretrained_transformer_gets_a_lower_learning_rate(
    network, pretrained, settings, rate, shapes, monkeypatch
):
    create = networks.timm.create_model
    monkeypatch.setattr(
        networks.timm, "create_model", lambda name, _, **options: create(name, **options)
    )
    options = {"network": network, "pretrained": pretrained, "size": 32, "methods": ["vanilla"]}
    config = TrainConfig(data=str(shapes), settings=settings | {"epochs": 1}, **OPTIONS, **options)
    method = run_fit_stages(config, "vanilla")[1].method
    encoder_rate, head_rate = (group["lr"] for group in method.optimiser.param_groups[:2])
    assert encoder_rate / head_rate * method.settings["learning_rate"] == pytest.approx(
        rate, rel=0.02
    )
