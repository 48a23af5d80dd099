"""The public functions as a notebook sees them: signatures and reprs."""

import inspect
import re

import pytest
from helpers import QUICK
from PIL import Image

import trainer
from trainer import api
from trainer.api import keywords
from trainer.audits.onnx_model import InputFormat
from trainer.data.dataset import LABEL_OPTIONS, DataOptions
from trainer.utils.options import list_options

FUNCTIONS = [name for name, _ in inspect.getmembers(api, inspect.isfunction)]
# Callers may pass these wider types, which validation converts to the fields' types.
WIDER_TYPES = {
    r"tuple\[(.*?), \.\.\.\]": r"collections.abc.Sequence[\1]",
    r"dict\[": "collections.abc.Mapping[",
    r"int \| float|typing.Annotated\[float, Gt\(gt=0\)\]": "float",
}


@pytest.mark.parametrize(
    ("keyword_class", "config_class"),
    [
        (keywords.DataKeywords, DataOptions),
        (keywords.TrainKeywords, trainer.TrainConfig),
        (keywords.InputKeywords, InputFormat),
    ],
)
def test_keywords_match_the_config_fields(keyword_class, config_class):
    names = [option.name for option in list_options(config_class)] or config_class.model_fields
    expected = {name: str(config_class.model_fields[name].annotation) for name in names}
    for pattern, replacement in WIDER_TYPES.items():
        expected = {name: re.sub(pattern, replacement, hint) for name, hint in expected.items()}
    actual = {
        name: str(hint).replace(" | pathlib.Path", "")
        for name, hint in keyword_class.__annotations__.items()
    }
    assert actual == expected
    assert tuple(keywords.LabelKeywords.__annotations__) == LABEL_OPTIONS


@pytest.mark.parametrize("name", FUNCTIONS)
def test_every_parameter_is_named_and_typed(name):
    for parameter in inspect.signature(getattr(trainer, name)).parameters.values():
        assert parameter.kind != parameter.VAR_KEYWORD
        assert parameter.annotation is not parameter.empty


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (trainer.train, "tune: bool = False"),
        (trainer.compare, "tune: bool = True"),
        (trainer.inspect, "split_seed: int = 0"),
        (trainer.audit, "crop_share: float = 0.875"),
        (trainer.stress, "bgr: bool = False"),
    ],
)
def test_signature_shows_option_defaults(function, expected):
    assert expected in str(inspect.signature(function))


@pytest.mark.parametrize("name", ["train", "compare", "inspect", "find_shortcuts", "audit"])
def test_unknown_option_raises_evenhand_error(name):
    with pytest.raises(trainer.EvenhandError, match="taget"):
        getattr(trainer, name)("demo", taget="shape")


def test_no_result_has_the_default_repr(shape_models, shapes, tmp_path, monkeypatch):
    # One transform and no clustering are enough for a repr, and much faster.
    monkeypatch.setattr("trainer.audits.stress.TRANSFORMS", ["warm"])
    monkeypatch.setattr("trainer.audits.diagnosis.list_partitions", lambda search: [])
    model, image = shape_models["vanilla"], Image.new("RGB", (56, 56))
    comparison = trainer.compare(
        shapes, seeds=1, out=tmp_path, target="shape", methods=["vanilla"], tune=False, **QUICK
    )
    diagnosis = trainer.find_shortcuts(shapes, model=model)
    stress = trainer.stress(model, shapes, pictures=1)
    results = [
        shape_models,
        model.card,
        comparison,
        trainer.load_model(model.folder),
        trainer.recommend(shape_models),
        trainer.inspect(shapes, target="shape"),
        trainer.evaluate(model, shapes),
        trainer.predict(model, image),
        trainer.picture_table(shape_models, shapes),
        trainer.find_shortcuts(shapes, target="shape", size=QUICK["size"]),
        diagnosis,
        stress,
    ]
    assert [repr(result) for result in results if " at 0x" in repr(result)] == []
    assert f"accuracy is {diagnosis.accuracy.share:.1%}" in repr(diagnosis)
    assert all(result.title in repr(stress) for result in stress.edits)
