"""Fast mode with a timm model, a user's ONNX encoder, and a custom backbone module."""

import shutil
import sys

import numpy as np
import onnxruntime
import pytest
import timm
import torch
from helpers import QUICK, load_portrait
from onnx import TensorProto
from tiny_encoder import write_encoder

import trainer
from trainer import EvenhandError
from trainer.encoders import backbones, dinov2
from trainer.encoders.dinov2_graph import build_graph
from trainer.encoders.preprocessing import PADDING
from trainer.models import heat_maps
from trainer.utils.paths import get_backbones_directory

RESNET = "timm/resnet18.a1_in1k"
PIXELS = np.random.default_rng(0).integers(0, 256, (3, 48, 48, 3), np.uint8)
ACTIVE_PD = {"target": "colour", "biases": ["background"], "methods": ["active-pd"]}
NO_SEARCH = QUICK["settings"] | {"edit_weight": 0}


def standardize_pixels(pixels):
    return (pixels / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]


def pool_to_grid(pixels, length):
    """Return the N×`length`×`length`×3 cell means of `pixels`."""
    return pixels.reshape(len(pixels), length, 48 // length, length, -1, 3).mean(axis=(2, 4))


def compute_embeddings(pixels):
    return np.hstack([pool_to_grid(pixels, length).reshape(len(pixels), -1) for length in (1, 3)])


STANDARDIZED = standardize_pixels(PIXELS)


def assert_model_serves(model, image, directory):
    """Check predictions, the export, proxy swaps and heat maps, on a copy of `model`."""
    model = trainer.load_model(shutil.copytree(model.folder, directory / "copy"))
    (record,) = trainer.predict(model, image)
    path = directory / "model.onnx"
    trainer.export(model, path)
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    pixels = trainer.prepare(image, framing="whole", size=model.card.preprocessing.size)
    batch_size = session.get_inputs()[0].shape[0]
    batch = np.repeat(pixels[None], batch_size if isinstance(batch_size, int) else 1, axis=0)
    probabilities, *_ = session.run(None, {"image": batch})
    assert probabilities[0] == pytest.approx([*record["probabilities"].values()], abs=1e-4)
    swapped = {tuple(swap["probabilities"].values()) for swap in record["swaps"]}
    assert len(swapped) == 2 ** len(model.proxy_attributes) > 1

    # Only the first occlusion changes this image.
    crop = np.full_like(pixels, PADDING)
    crop[: len(crop) // 7, : len(crop) // 7] = 0, 0, 255
    heat = np.abs(heat_maps.compute_heat_map(model, heat_maps.embed_occlusions(model, crop)))
    assert heat[0, 0] > 100 * max(heat[2:].max(), heat[:, 2:].max(), 1e-6)


@pytest.mark.parametrize(
    ("graph_options", "options", "expected"),
    [
        ({}, {}, compute_embeddings(STANDARDIZED)),
        ({"output": "tokens"}, {"normalise": "0..1"}, compute_embeddings(PIXELS / 255)),
        ({"size": "N"}, {"size": 48, "normalise": "-1..1"}, compute_embeddings(PIXELS / 127.5 - 1)),
        ({"dtype": TensorProto.UINT8}, {}, compute_embeddings(PIXELS)),
        ({"batch": 2, "opset": 11}, {}, compute_embeddings(STANDARDIZED)),
        ({"output": "flat"}, {}, np.moveaxis(pool_to_grid(STANDARDIZED, 6), 3, 1).reshape(3, -1)),
    ],
    ids=["map", "tokens", "dynamic size", "uint8", "old opset and fixed batch", "flat"],
)
def test_onnx_backbone_embeddings_match_numpy(graph_options, options, expected, home, tmp_path):
    path = write_encoder(tmp_path / "encoder.onnx", **graph_options)
    embeddings = trainer.embed(PIXELS, backbone=path, **options)
    assert embeddings == pytest.approx(expected, rel=2e-3, abs=1e-3)


@pytest.mark.parametrize(
    ("graph_options", "settings"),
    [
        ({"output": "tokens", "subgraph": True}, NO_SEARCH),
        ({"output": "flat", "batch": 2, "opset": 11}, QUICK["settings"]),
    ],
    ids=["subgraph", "search without patches"],
)
def test_a_model_works_after_its_onnx_backbone_is_deleted(
    graph_options, settings, shapes, home, tmp_path
):
    path = write_encoder(tmp_path / "encoder.onnx", **graph_options)
    options = ACTIVE_PD | {"settings": settings, "backbone": path, "out": tmp_path / "out"}
    model = trainer.train(shapes, **options)["active-pd"]
    assert model.card.metrics.accuracy > 0.9
    assert model.card.config.backbone == "encoder.onnx"
    write_encoder(path, output="tokens")
    with pytest.raises(EvenhandError, match="already exists"):
        trainer.train(shapes, **options)

    path.unlink()
    shutil.rmtree(home / "backbones")
    assert trainer.evaluate(model, shapes).groups == model.card.metrics.groups
    assert_model_serves(model, shapes.parent / "images/1.png", tmp_path)


def test_an_invalid_backbone_raises_with_the_cause(home, in_process_conversion, tmp_path):
    path = write_encoder(tmp_path / "encoder.onnx")
    (tmp_path / "text.onnx").write_text("no model")
    for options, message in [
        ({"backbone": tmp_path / "missing.onnx"}, "no file"),
        ({"backbone": tmp_path / "text.onnx"}, "no ONNX model"),
        ({"backbone": path, "size": 64}, "takes 48×48"),
        ({"backbone": "timm/resnet-18"}, "Is it timm/resnet18"),
        ({"normalise": "0..1"}, "Only an ONNX backbone"),
    ]:
        with pytest.raises(EvenhandError, match=message):
            trainer.embed(PIXELS, **options)


def test_an_error_in_the_subprocess_reaches_the_caller(home, monkeypatch, tmp_path):
    monkeypatch.setenv("EVENHAND_BACKBONE", str(tmp_path))
    with pytest.raises(EvenhandError, match="EVENHAND_BACKBONE has no"):
        dinov2.fetch_weights()


def test_corrupt_weights_raise_with_the_filename(tmp_path):
    (tmp_path / "weights.safetensors").write_bytes(b"truncated")
    with pytest.raises(EvenhandError, match="safetensors is damaged"):
        build_graph(tmp_path / "weights.safetensors", dinov2.STANDARD)


def test_timm_backbone_embeddings_match_timm(in_process_conversion):
    pixels = np.asarray(load_portrait())[None, 60:156, 180:276]
    (embedding,) = trainer.embed(pixels, backbone=RESNET, size=96)
    network = timm.create_model(RESNET[5:], True, cache_dir=get_backbones_directory() / "timm")
    inputs = torch.tensor(standardize_pixels(pixels)).float().permute(0, 3, 1, 2)
    with torch.no_grad():  # At 96 px, the last feature map is the 3×3 grid.
        cells = network.eval().forward_features(inputs)[0].flatten(1).T.numpy()
    assert embedding == pytest.approx(np.append(cells.mean(axis=0), cells), rel=2e-3, abs=2e-3)


@pytest.mark.usefixtures("reduced_search")
def test_a_timm_backbone_searches_debiases_serves_and_exports(in_process_conversion, tmp_path):
    options = {"backbone": RESNET, "size": 96, "methods": ["vanilla", "echo-pd"], "fraction": 0.5}
    options["settings"] = {"epochs": 3}
    vanilla, model = trainer.train("demo", **options, out=tmp_path / "out").values()
    assert (model.card.backbone.name, model.card.has_inferred_proxies) == (RESNET, True)
    assert f"--backbone={RESNET}" in model.card.config.to_command()
    baseline_accuracy = vanilla.card.metrics.worst_group_accuracy
    assert model.card.metrics.worst_group_accuracy > baseline_accuracy + 0.05
    assert_model_serves(model, load_portrait(), tmp_path)


CUSTOM_BACKBONE_SOURCE = """
from pathlib import Path

from trainer.encoders import adapter
from trainer.encoders.backbones.onnx_file import get_graph_path, open_converted
from trainer.utils import files


def claims(name):
    return name == "grid-means"


def open_encoder(request, progress):
    path = get_graph_path(request.name)
    if not path.exists():
        network = adapter.load_network(Path(__file__).with_suffix(".onnx"))
        files.write_bytes(path, adapter.adapted(network, None, "0..1"))
    return open_converted(path, request.name, request)
"""


def test_a_backbone_type_is_one_module(shapes, home, tmp_path, monkeypatch):
    # The module's name sorts after the fallback, timm_model.
    (tmp_path / "zonal.py").write_text(CUSTOM_BACKBONE_SOURCE)
    write_encoder(tmp_path / "zonal.onnx")
    with monkeypatch.context() as patch:
        patch.setattr(backbones, "__path__", [*backbones.__path__, str(tmp_path)])
        embeddings = trainer.embed(PIXELS, backbone="grid-means")
        options = ACTIVE_PD | {"settings": NO_SEARCH, "backbone": "grid-means"}
        models = trainer.train(shapes, **options, out=tmp_path / "out")
    del sys.modules[f"{backbones.__name__}.zonal"]
    assert embeddings == pytest.approx(compute_embeddings(PIXELS / 255), abs=1e-3)
    assert_model_serves(models["active-pd"], load_portrait(), tmp_path)
