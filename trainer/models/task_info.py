"""Descriptions of a shipped task, from the file `task.json` in the directory of its models."""

from pathlib import Path

from pydantic import BaseModel

from trainer.utils.files import read_versioned

FILE = "task.json"
SAMPLE = "sample.png"
FORMAT_VERSION = 1


class SampleNote(BaseModel):
    """A description of the task's `sample.png`."""

    caption: str
    label: str
    """The true class, as spelled in the data."""
    caveat: str = ""
    """It discloses that the recommended model misclassifies the sample."""


class TaskInfo(BaseModel):
    """The meaning of the data's columns and values, which a card does not store."""

    format_version: int = FORMAT_VERSION
    opens_first: bool = False
    """Whether this is the dashboard's default task."""
    question: str
    """It completes "These models tell …"."""
    skew: str
    """It completes "In the training images, …"."""
    meanings: dict[str, str] = {}
    """The definition of each name that charts show."""
    sample: SampleNote | None = None


def read_task_info(directory: Path) -> TaskInfo | None:
    """Return the `task.json` in `directory`, or None if there is none."""
    path = directory / FILE
    return read_versioned(path, TaskInfo, FORMAT_VERSION) if path.is_file() else None
