"""Looking up models by name: the shipped ones and those of the user's runs."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from trainer.methods import registry
from trainer.models.model import CARD_FILE, Model
from trainer.models.task_info import read_task_info
from trainer.utils import files, paths
from trainer.utils.errors import EvenhandError
from trainer.utils.text import format_names

RUN_MODELS = "models"


@dataclass(frozen=True)
class Task:
    """A directory of models, one per method."""

    name: str
    directory: Path

    def list_methods(self) -> list[str]:
        children = files.list_visible_directories(self.directory)
        return registry.sort_names(path.name for path in children if (path / CARD_FILE).exists())


def list_tasks(extra_directories: Sequence[Path] = ()) -> list[Task]:
    """Return the tasks that have a model: `extra_directories`, shipped, then runs, newest first."""
    shipped = files.list_visible_directories(paths.SHIPPED_MODELS)
    runs = files.list_visible_directories(paths.get_runs_directory())
    tasks = [Task(str(path), path) for path in extra_directories]
    tasks += [Task(path.name, path) for path in shipped]
    tasks += [Task(path.name, path / RUN_MODELS) for path in reversed(runs)]
    return [task for task in tasks if task.list_methods()]


def get_default_task(tasks: Sequence[Task]) -> str:
    """Return the name of the shipped task with `opens_first`, or else of the first of `tasks`."""
    for task in tasks:
        if task.directory.parent == paths.SHIPPED_MODELS:
            info = read_task_info(task.directory)
            if info and info.opens_first:
                return task.name
    return tasks[0].name if tasks else ""


def load_model(name: str | Path) -> Model:
    """Open a stored model. The result has its `card`, and its directory as `folder`.

    Nothing is unpickled. A link out of the directory, an ONNX file that names other files, and a
    card of a newer format are errors.

    Args:
        name: its directory, or a name from `evenhand list`.

    Files:
        card.json: the settings, metrics, findings and selections. `trained_as` is the method that
            was really trained. `card.config` trains the model again, and has `DATA` in place of the
            path.
        head.onnx, checkpoint.safetensors: the head, and its weights and proxies.
        encoder.onnx: the backbone, unless it is the default one and not fine-tuned.
        scores.npz, scores-val.npz, scores-train.npz, scores-edited.npz: the test, validation and
            any cross-validated scores, without file names.
        sides-SPLIT.npz, groups-SPLIT.npz: each image's inferred attribute values and group.
        attribute-classifiers.json: a classifier per finding, to group new images. On faces it is
            sensitive.
        seen.npy, training-index.npz: hashes that recognise the training images.
        novelty.npz: the out-of-distribution detector.
        notes.json: the user's threshold, names and checks. For a read-only model, these go to the
            user data directory.

    Example:
        >>> trainer.load_model("smiling/echoes").card.metrics.worst_group_accuracy
    """
    path = _to_path(name)
    if (path / CARD_FILE).exists():
        return Model(path)
    directories = {
        f"{task.name}/{method}": task.directory / method
        for task in list_tasks()
        for method in task.list_methods()
    }
    if path.as_posix() in directories:
        return Model(directories[path.as_posix()])
    if methods := Task("", path).list_methods():
        raise EvenhandError(f"{name} holds several models. Name one, such as {path / methods[0]}.")
    raise EvenhandError(
        f"There is no model {str(name)!r}. Give a model directory, or one of "
        f"{format_names(directories, 15)}."
    )


def load_task(name: object) -> dict[str, Model]:
    """Open the models of the task or directory `name`, by method.

    If `name` is one model, the result includes its sibling vanilla model of the same data.
    """
    path, tasks = _to_path(name), {task.name: task for task in list_tasks()}
    for task in (Task("", path), tasks.get(str(name))):
        if task and task.list_methods():
            return {method: Model(task.directory / method) for method in task.list_methods()}
    model = load_model(path)
    sibling = model.folder.absolute().with_name(registry.BASELINE)
    vanilla = Model(sibling) if (sibling / CARD_FILE).exists() else None
    if vanilla and vanilla.card.data == model.card.data:
        return {registry.BASELINE: vanilla, model.card.method: model}
    return {model.card.method: model}


def _to_path(name: object) -> Path:
    if not isinstance(name, str | os.PathLike):
        raise EvenhandError(
            f"A model is one of those that `train` returns, its directory, or a name such as "
            f"'smiling/echoes'. This is a {type(name).__name__}."
        )
    return Path(name).expanduser()
