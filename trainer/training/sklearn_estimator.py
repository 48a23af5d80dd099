"""Every fast-mode method as a scikit-learn classifier, on any embeddings."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import check_random_state
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from trainer.data.dataset import DATA_PLACEHOLDER
from trainer.encoders.base import GRID, EmbeddingLayout
from trainer.encoders.projection import fit_with_settings
from trainer.methods import registry
from trainer.models.config import TrainConfig
from trainer.shortcuts.detectors import SearchData
from trainer.shortcuts.search import search_shortcuts
from trainer.training import plan
from trainer.training.fast import HeadTrainer
from trainer.training.selection import train_and_select
from trainer.utils import limits
from trainer.utils.errors import EvenhandError, convert_validation_errors
from trainer.utils.progress import SILENT

_INPUT_HINT = "\nX is a row of numbers for each sample, such as trainer.embed gives for images."


class ArrayError(EvenhandError, ValueError, TypeError):
    """Bad input, of the types that scikit-learn's callers catch too."""


class DebiasedClassifier(ClassifierMixin, BaseEstimator):
    """A classifier on embeddings that does not take their shortcuts.

    The embeddings are standardised and reduced to principal components, and the method trains a
    head on those, as in fast mode.

    Args:
        method: a name from `evenhand list`, or the path of your own method's file.
        settings: changes to the method's settings, such as `{"weight_decay": 0.3}`.
        tune: whether to try six settings on the validation rows.
        rejected: the numbers of found shortcuts that should not be mitigated.
        has_grid: whether each row is pooled features and then nine grid cells' of the same width,
            as from `trainer.embed`. The outer cells then get the setting `edge_weight`.
        validation_fraction: the share of each group that is held out, to choose among variants.
        random_state: the seed, for that split and for training.

    Attributes:
        classes_: the classes, in the order of `predict_proba`'s columns.
        shortcuts_: what the search found, for a method that searches.
        sides_: each row's attribute value for each of those, as an array of N×shortcuts.
        selection_: how the model was chosen, in words.

    Example:
        >>> model = DebiasedClassifier(method="active-pd").fit(X, y, biases=hospital)
        >>> model.predict(X_new)
    """

    def __init__(
        self,
        method: str = registry.DEFAULT_LABEL_FREE,
        *,
        settings: dict[str, float] | None = None,
        tune: bool = False,
        rejected: tuple[int, ...] = (),
        has_grid: bool = False,
        validation_fraction: float = 0.15,
        random_state: Any = 0,
    ) -> None:
        self.method = method
        self.settings = settings
        self.tune = tune
        self.rejected = rejected
        self.has_grid = has_grid
        self.validation_fraction = validation_fraction
        self.random_state = random_state

    def fit(self, X: ArrayLike, y: ArrayLike, biases: ArrayLike | None = None) -> Self:
        """Train on embeddings `X` with classes `y`.

        `biases` has a value, or a row of values, for each row of `X`. They are categories of any
        type, with None or NaN where one is not known. A label-free method never sees them.
        """
        with _convert_errors(_INPUT_HINT):
            X, y = validate_data(self, X, y, dtype=np.float32, ensure_min_samples=2)
        with _convert_errors():
            check_classification_targets(y)
            random = check_random_state(self.random_state)
        self.classes_, labels = np.unique(y, return_inverse=True)
        if len(self.classes_) < 2:
            raise ArrayError("y has only 1 class. A classifier needs two or more.")
        config = self._make_config(random)
        bias_labels, value_counts = _encode_biases(biases, len(labels))
        shape = (len(self.classes_), *value_counts)
        # The biases take no part in a label-free method's split, and so none in its model.
        is_label_free = registry.get_about(self.method).bias_labels == "never"
        strata = np.column_stack([labels] if is_label_free else [labels, bias_labels])
        is_val = self._sample_val_mask(strata, random)
        masks = {"train": ~is_val, "val": is_val, "test": np.zeros(len(labels), bool)}
        splits = {n: plan.LabelArrays(labels[m], bias_labels[m], shape) for n, m in masks.items()}
        with _convert_errors():
            plan.get_usable_methods(config, splits, (), SILENT)

        embeddings, settings = np.asarray(X), config.get_settings(self.method)
        layout = self._get_layout()
        projection = fit_with_settings(embeddings[~is_val], layout, settings, config.seed)
        features = {split: projection(embeddings[mask]) for split, mask in masks.items()}
        findings = None
        if plan.mitigates_findings(config, self.method):
            ordered_labels = np.concatenate([split.labels for split in splits.values()])
            sizes = {split: len(rows) for split, rows in features.items()}
            inputs = np.concatenate(list(features.values()))
            findings = search_shortcuts(SearchData(inputs, ordered_labels, sizes))
        trainer = HeadTrainer(features, splits, SILENT)
        selection = train_and_select(trainer, config, self.method, findings)
        self.projection_, self.network_ = projection, selection.method.network.eval().double()
        self.selection_ = selection.description
        self.shortcuts_ = findings.search.shortcuts if findings else []
        self.sides_ = np.zeros((len(labels), len(self.shortcuts_)), int)
        for split, mask in masks.items():
            self.sides_[mask] = findings.by_split[split].attribute_values if findings else 0
        return self

    def predict_proba(self, X: ArrayLike) -> np.ndarray:
        """Return the class probabilities for `X`, with any proxies at the intervention value."""
        check_is_fitted(self)
        with _convert_errors(_INPUT_HINT):
            rows = validate_data(self, X, dtype=np.float64, order="C", reset=False)
        with torch.no_grad():
            inputs = torch.from_numpy((rows - self.projection_.mean) @ self.projection_.matrix)
            return self.network_(inputs).softmax(dim=1).numpy()

    def predict(self, X: ArrayLike) -> np.ndarray:
        """Return the most probable class for each row of `X`."""
        indices = self.predict_proba(X).argmax(axis=1)
        return self.classes_[indices]

    def _make_config(self, random: np.random.RandomState) -> TrainConfig:
        fields = {"methods": [self.method], "settings": self.settings or {}, "tune": self.tune}
        fields |= {
            "rejected": self.rejected,
            "seed": random.randint(2**31),
            "data": DATA_PLACEHOLDER,
        }
        with _convert_errors(), convert_validation_errors():
            config = TrainConfig.model_validate(fields)
            config.check()
        return config

    def _get_layout(self) -> EmbeddingLayout:
        width, remainder = divmod(self.n_features_in_, 1 + GRID**2)
        if self.has_grid and remainder:
            raise ArrayError(f"With has_grid, X's {self.n_features_in_} columns must be ten parts.")
        return (
            EmbeddingLayout(width, width) if self.has_grid else EmbeddingLayout(self.n_features_in_)
        )

    def _sample_val_mask(self, strata: np.ndarray, random: np.random.RandomState) -> np.ndarray:
        """Select `validation_fraction` of the rows from each distinct row of `strata`."""
        if not 0 <= self.validation_fraction < 1:
            raise ArrayError("validation_fraction must be from 0 to under 1.")
        groups = np.unique(strata, axis=0, return_inverse=True)[1]
        is_val = np.zeros(len(strata), bool)
        for group in range(groups.max() + 1):
            rows = random.permutation(np.flatnonzero(groups == group))
            is_val[rows[: int(len(rows) * self.validation_fraction)]] = True
        return is_val


def _encode_biases(biases: ArrayLike | None, count: int) -> tuple[np.ndarray, list[int]]:
    """Return `count` rows of integer codes for `biases`, -1 if missing, and each value count."""
    table = np.empty((count, 0)) if biases is None else np.asarray(biases, dtype=object)
    if table.ndim not in (1, 2) or len(table) != count:
        raise ArrayError(f"biases has the shape {table.shape}. It needs {count} values, or rows.")
    with _convert_errors():
        columns = [pd.factorize(column, sort=True) for column in table.reshape(count, -1).T]
    for _, values in columns:
        limits.check_limit(len(values), limits.MAX_BIAS_VALUES, "values of a bias", ArrayError)
    numbers = np.array([codes for codes, _ in columns], np.int64).reshape(len(columns), count).T
    return numbers, [max(len(values), 1) for _, values in columns]


@contextmanager
def _convert_errors(hint: str = "") -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, EvenhandError) as error:
        raise ArrayError(f"{error}{hint}") from error
