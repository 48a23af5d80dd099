"""In-memory images and data sets give the same results as their files."""

import inspect
import io

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import QUICK, encode_image, load_portrait
from PIL import Image

import trainer
from trainer import EvenhandError
from trainer.encoders import dinov2, runtime
from trainer.runs import jobs, store

OPTIONS = {"target": "shape", "biases": ["background", "colour"]}
CONVERTERS = {
    "text": str,
    "path": lambda path: path,
    "bytes": lambda path: path.read_bytes(),
    "opened": Image.open,
    "opened in memory": lambda path: Image.open(io.BytesIO(path.read_bytes())),
    "loaded": lambda path: Image.open(path).convert("RGB"),
    "array": lambda path: np.array(Image.open(path)),
    "floats": lambda path: np.array(Image.open(path)) / 255,
    "tensor": lambda path: torch.from_numpy(np.array(Image.open(path))).permute(2, 0, 1) / 255,
}


@pytest.fixture
def frame(shapes):
    table = pd.read_csv(shapes)
    return table.assign(path=[shapes.parent / path for path in table["path"]])


def convert_image_column(image_type, frame):
    return frame.drop(columns="path").assign(photo=frame["path"].map(CONVERTERS[image_type]))


def make_hugging_face_dataset(frame):
    import datasets

    columns = {name: list(frame[name]) for name in ("background", "colour")}
    columns |= {"image": [path.read_bytes() for path in frame["path"]]}
    # The class indices are in reverse alphabetical order, so using them as labels would fail.
    columns |= {"shape": (frame["shape"] == "disc").astype(int).tolist()}
    data = datasets.Dataset.from_dict(columns).cast_column("image", datasets.Image())
    return data.cast_column("shape", datasets.ClassLabel(names=["square", "disc"]))


def make_hugging_face_splits(frame):
    import datasets

    groups = frame.replace({"split": {"val": "validation"}}).groupby("split")
    return datasets.DatasetDict({name: make_hugging_face_dataset(rows) for name, rows in groups})


def make_torchvision_datasets(frame, directory):
    from torchvision.datasets import ImageFolder

    for row in frame.itertuples():
        (directory / row.split / row.shape).mkdir(parents=True, exist_ok=True)
        (directory / row.split / row.shape / row.path.name).write_bytes(row.path.read_bytes())
    return {name: ImageFolder(directory / name) for name in ("train", "val", "test")}


def get_probabilities(records):
    return np.array([list(record["probabilities"].values()) for record in records])


@pytest.mark.parametrize("image_type", CONVERTERS)
def test_each_image_type_predicts_like_its_file(image_type, frame, shape_models):
    model = shape_models["vanilla"]
    paths = list(frame["path"][::48])
    expected = get_probabilities(trainer.predict(model, paths))
    images = list(map(CONVERTERS[image_type], paths))
    assert get_probabilities(trainer.predict(model, images)) == pytest.approx(expected, abs=1e-4)
    single = get_probabilities(trainer.predict(model, images[1]))
    assert single == pytest.approx(expected[1:2], abs=1e-4)
    if image_type in ("array", "tensor"):
        stack = (np if image_type == "array" else torch).stack(images)
        assert get_probabilities(trainer.predict(model, stack)) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("image_type", ["text", "loaded", "array", "Hugging Face"])
def test_in_memory_data_trains_the_same_model_as_files(image_type, frame, shape_models, tmp_path):
    is_frame = image_type in CONVERTERS
    data = convert_image_column(image_type, frame) if is_frame else make_hugging_face_splits(frame)
    assert trainer.inspect(data, **OPTIONS).pictures == {"train": 96, "val": 16, "test": 32}
    models = trainer.train(data, **OPTIONS, methods=["active-pd"], **QUICK, out=tmp_path)
    model = models["active-pd"]
    expected = shape_models["active-pd"]
    assert model.card.data.fingerprint == expected.card.data.fingerprint
    assert model.head.graph == expected.head.graph
    assert trainer.evaluate(expected, data).groups == expected.card.metrics.groups

    test = data[data["split"] == "test"] if is_frame else data["test"]
    paths = frame["path"][frame["split"] == "test"]
    assert get_probabilities(trainer.predict(model, test)) == pytest.approx(
        get_probabilities(trainer.predict(expected, paths)), abs=1e-4
    )


def test_torchvision_datasets_and_subsets(frame, shape_models, tmp_path):
    data = make_torchvision_datasets(frame, tmp_path)
    expected = shape_models["vanilla"]
    model = trainer.train(data, methods=["echoes"], **QUICK, out=tmp_path / "out")["echoes"]
    assert model.card.target.values == ("disc", "square")
    assert model.head.graph == shape_models["echoes"].head.graph
    assert trainer.evaluate(expected, data["test"]).accuracy == expected.card.metrics.accuracy
    assert sum(trainer.inspect(data["train"]).pictures.values()) == 96
    subset = torch.utils.data.Subset(data["test"], [20, 3])
    paths = [data["test"].samples[index][0] for index in (20, 3)]
    assert [record["path"] for record in trainer.predict(model, subset)] == paths


def test_in_memory_run_is_listed_but_cannot_be_restarted(frame, shape_models):
    models = trainer.train(frame, target="shape", methods=["vanilla"], **QUICK)
    run = store.find_run_of_model(models["vanilla"])
    try:
        assert (run.read_state().status, store.get_data_config(models["vanilla"])) == ("done", None)
        with pytest.raises(EvenhandError, match="in memory"):
            jobs.restart(run)
        with pytest.raises(EvenhandError, match="in memory"):
            jobs.retrain(run, (1,))
    finally:
        jobs.delete(run)


def test_embed_preserves_order_and_uses_the_cache(home, monkeypatch):
    photo = np.asarray(load_portrait())
    pixels = np.stack([photo[top : top + 56, 200:256] for top in (0, 100, 200, 100)])
    expected = runtime.encode_with_graph(dinov2.prepare_graph(), pixels)
    embeddings = trainer.embed(pixels, size=56)
    assert (embeddings.shape, embeddings.dtype) == ((4, 3840), np.float32)
    assert embeddings == pytest.approx(expected, rel=2e-3, abs=2e-3)
    monkeypatch.delattr(runtime, "run_file")
    assert np.array_equal(trainer.embed(list(pixels[::-1]), size=56), embeddings[::-1])
    assert trainer.embed([], size=56).shape == (0, 3840)


def test_invalid_image_is_reported_at_its_index(shape_models):
    normalised = np.random.default_rng(0).normal(size=(20, 20, 3))
    images = [encode_image(load_portrait()), normalised, b"no image"]
    valid, scaled, corrupt = trainer.predict(shape_models["vanilla"], images)
    assert "label" in valid
    assert (scaled["path"], corrupt["path"]) == ("image 1", "image 2")
    assert "no normalisation" in scaled["error"]
    with pytest.raises(EvenhandError, match="image 1 cannot be used"):
        trainer.embed(images, size=56)


INVALID_DATA = [
    None,
    7,
    ["a.png", "b.png"],
    np.zeros((9, 384)),
    {"pictures": ["a.png"]},
    pd.Series(["a.png"]),
    torch.utils.data.TensorDataset(torch.zeros(2, 3, 8, 8)),
]


@pytest.mark.parametrize("data", INVALID_DATA, ids=lambda data: type(data).__name__)
def test_invalid_data_error_lists_the_supported_types(data, shape_models):
    model = shape_models["vanilla"]
    for call in (trainer.inspect, trainer.train, lambda data: trainer.evaluate(model, data)):
        with pytest.raises(EvenhandError, match="a DataFrame, a torchvision ImageFolder"):
            call(data)


@pytest.mark.parametrize(
    "images",
    [None, 7, [[1, 2]], np.zeros(5), np.zeros((2,) * 5), np.float32(1), pd.DataFrame({"a": [1]})],
    ids=range(7),
)
def test_invalid_images_error_lists_the_supported_types(images, shape_models):
    for call in (trainer.embed, lambda value: trainer.predict(shape_models["vanilla"], value)):
        with pytest.raises(EvenhandError, match="a path, a PIL image"):
            call(images)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: trainer.predict(torch.nn.Linear(1, 1), "a.png"), "This is a Linear"),
        (lambda: trainer.recommend([]), "This is a list"),
        (lambda: trainer.train("demo", out=3), "A path is needed"),
        (lambda: trainer.train("demo", bias=["colour"]), "no option 'bias'"),
        (lambda: trainer.train("demo", seed="first"), "seed"),
        (lambda: trainer.train("demo", backbone=torch.nn.Identity()), "backbone"),
        (lambda: trainer.inspect(pd.DataFrame()), "holds images"),
        (lambda: trainer.embed("a.png", framing="hand"), "'whole' or 'face'"),
        (lambda: trainer.set_threshold("cars/vanilla", "high"), "threshold"),
        (
            lambda: trainer.evaluate("cars/vanilla", "demo", target="shape", threshold="high"),
            "threshold",
        ),
        (lambda: trainer.compare("demo", seeds="3"), "seed"),
    ],
    ids=range(11),
)
def test_invalid_argument_raises_a_specific_error(call, message):
    with pytest.raises(EvenhandError, match=message):
        call()


def test_public_function_signatures_can_be_inspected():
    """`inspect.signature` evaluates annotations, which may name lazily imported libraries."""
    functions = filter(inspect.isfunction, (getattr(trainer, name) for name in trainer.__all__))
    first_parameters = {
        function.__name__: next(iter(inspect.signature(function).parameters), "")
        for function in functions
    }
    assert (first_parameters["train"], first_parameters["picture_table"]) == ("data", "models")
