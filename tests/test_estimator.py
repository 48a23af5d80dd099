"""DebiasedClassifier, and through it every method on embeddings with a known shortcut."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from trainer import DebiasedClassifier, EvenhandError
from trainer.methods import registry, settings

SHORT = {"steps_per_epoch": 25}


def make_skewed_data(count, skew, seed):
    """Return features, three classes, and a stronger bias that equals the class at rate `skew`."""
    random = np.random.default_rng(seed)
    y = np.arange(count) % 3
    bias = np.where(random.random(count) < skew, y, (y + random.integers(1, 3, count)) % 3)
    encodings = [np.repeat(np.eye(3)[values], 4, axis=1) for values in (y, bias)]
    signal = np.hstack([1.6 * encodings[0], 4 * encodings[1], np.zeros((count, 8))])
    return signal + random.normal(size=signal.shape), y, bias


X, Y, BIAS = make_skewed_data(2400, 0.97, seed=0)
NEW_X, NEW_Y, NEW_BIAS = make_skewed_data(1800, 1 / 3, seed=1)


def compute_conflicting_accuracy(predicted):
    return (predicted == NEW_Y)[NEW_Y != NEW_BIAS].mean()


@parametrize_with_checks([DebiasedClassifier(settings={"epochs": 2, "steps_per_epoch": 20})])
def test_scikit_learn_estimator_checks(estimator, check):
    check(estimator)


@cache
def predict_with_vanilla(**shared_settings):
    model = DebiasedClassifier("vanilla", settings=shared_settings, validation_fraction=0.3)
    return model.fit(X, Y).predict(NEW_X)


@pytest.mark.parametrize("method", [name for name in registry.list_methods() if name != "vanilla"])
def test_every_method_beats_vanilla_with_the_same_settings(method):
    """A method whose debiasing has no effect fails, whatever its weight decay."""
    model = DebiasedClassifier(method, settings=SHORT, validation_fraction=0.3)
    predictions = model.fit(X, Y, BIAS).predict(NEW_X)
    resolved = settings.resolve_settings(method, "fast", SHORT)
    baseline = predict_with_vanilla(
        **{k: v for k, v in resolved.items() if k in settings.SHARED_KNOBS}
    )
    assert compute_conflicting_accuracy(predictions) > compute_conflicting_accuracy(baseline) + 0.05
    assert (predictions == NEW_Y).mean() > (baseline == NEW_Y).mean()


def test_the_search_finds_the_bias_without_labels_and_it_can_be_rejected():
    model = DebiasedClassifier(settings=SHORT).fit(X, Y)
    assert len(model.shortcuts_) == 1
    assert pd.crosstab(model.sides_[:, 0], BIAS).max(axis=1).sum() > 0.99 * len(X)
    with_labels = clone(model).fit(X, Y, biases=BIAS)
    assert np.array_equal(with_labels.predict_proba(NEW_X), model.predict_proba(NEW_X))
    with_rejection = clone(model).set_params(rejected=(1,)).fit(X, Y)
    assert compute_conflicting_accuracy(with_rejection.predict(NEW_X)) < 0.6
    assert compute_conflicting_accuracy(model.predict(NEW_X)) > 0.9


def test_a_pipeline_passes_named_classes_and_partly_known_biases():
    names = np.array(["cat", "bird", "dog"])
    sites = pd.Series(np.array(["north", "south", "east"])[BIAS]).where(np.arange(len(X)) % 2 == 0)
    pipeline = make_pipeline(StandardScaler(), DebiasedClassifier("reweight", settings=SHORT))
    pipeline.fit(pd.DataFrame(X), names[Y], debiasedclassifier__biases=sites)
    assert list(pipeline.classes_) == ["bird", "cat", "dog"]
    assert pipeline.score(pd.DataFrame(NEW_X), names[NEW_Y]) > 0.9


def test_edge_weight_0_ignores_the_outer_grid_cells():
    rows = np.random.default_rng(0).normal(size=(200, 20))
    model = DebiasedClassifier("vanilla", settings=SHORT | {"edge_weight": 0}, has_grid=True)
    model.fit(rows, rows[:, 10] > 0)
    only_pooled_and_middle = rows * np.isin(np.arange(20), [0, 1, 10, 11])
    assert model.predict_proba(only_pooled_and_middle) == pytest.approx(model.predict_proba(rows))
    assert model.score(rows, rows[:, 10] > 0) > 0.9


@pytest.mark.parametrize(
    ("options", "arguments", "cause"),
    [
        ({"method": "active-pd"}, (X, Y), "biases="),
        ({"method": "magic"}, (X, Y), "no method 'magic'"),
        ({"method": 3}, (X, Y), "methods"),
        ({"settings": {"speed": 1}}, (X, Y), "no setting 'speed'"),
        ({"has_grid": True}, (X, Y), "ten parts"),
        ({"validation_fraction": 1}, (X, Y), "validation_fraction"),
        ({}, (X, Y, BIAS[:9]), "It needs 2400 values"),
        ({}, (X, Y, X[:, 0]), "values of a bias"),
        ({}, (["a.png", "b.png"], [0, 1]), "trainer.embed"),
        ({}, (np.zeros((2, 8, 8, 3)), [0, 1]), "trainer.embed"),
    ],
    ids=range(10),
)
def test_invalid_input_raises_an_error_with_the_cause(options, arguments, cause):
    with pytest.raises(EvenhandError, match=cause):
        DebiasedClassifier(**options).fit(*arguments)
