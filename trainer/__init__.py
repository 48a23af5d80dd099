"""Evenhand shows the shortcut an image classifier took, and trains one that does not take it."""

import importlib
import os
from typing import TYPE_CHECKING, Any

from trainer.utils.errors import EvenhandError

# Both libraries read these when they are first imported, so they cannot be set per call.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
# Hub mirrors recommend a timeout of years, but one over 24 days overflows in httpcore2.
_MAX_TIMEOUT_SECONDS = 86_400
if (_timeout := os.environ.get("HF_HUB_ETAG_TIMEOUT", "")).isdecimal():
    os.environ["HF_HUB_ETAG_TIMEOUT"] = str(min(int(_timeout), _MAX_TIMEOUT_SECONDS))

if TYPE_CHECKING:
    from trainer import progress
    from trainer.api import (
        audit,
        compare,
        compare_models,
        embed,
        evaluate,
        export,
        find_shortcuts,
        inspect,
        load_model,
        load_search,
        name_shortcuts,
        picture_table,
        predict,
        prepare,
        recommend,
        repair_model,
        report,
        set_threshold,
        stress,
        study,
        train,
    )
    from trainer.models.config import TrainConfig
    from trainer.training.sklearn_estimator import DebiasedClassifier
    from trainer.utils.data_issues import DataIssue, DataIssueWarning

__all__ = [
    "DataIssue",
    "DataIssueWarning",
    "DebiasedClassifier",
    "EvenhandError",
    "TrainConfig",
    "audit",
    "compare",
    "compare_models",
    "embed",
    "evaluate",
    "export",
    "find_shortcuts",
    "inspect",
    "load_model",
    "load_search",
    "name_shortcuts",
    "picture_table",
    "predict",
    "prepare",
    "progress",
    "recommend",
    "repair_model",
    "report",
    "set_threshold",
    "stress",
    "study",
    "train",
]

# The names that are not in `trainer.api`.
_MODULE_BY_NAME = {
    "DataIssue": "trainer.utils.data_issues",
    "DataIssueWarning": "trainer.utils.data_issues",
    "DebiasedClassifier": "trainer.training.sklearn_estimator",
}


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


def __getattr__(name: str) -> Any:
    """Import `name` on first use. The estimator needs torch, which is slow to import."""
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version("evenhand")
    if name not in __all__:
        raise AttributeError(f"module 'trainer' has no attribute {name!r}")
    if name == "progress":
        return importlib.import_module("trainer.progress")
    return getattr(importlib.import_module(_MODULE_BY_NAME.get(name, "trainer.api")), name)
