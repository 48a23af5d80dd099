"""Problems in the user's data that change what a metric means.

One record reaches the terminal, `warnings.warn`, the model card, the report and the dashboard.
"""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

type IssueKind = Literal[
    "leak",
    "skipped_file",
    "guessed_column",
    "missing_values",
    "imbalance",
    "small_group",
    "no_face",
    "value_range",
    "sampled",
]

MAX_EXAMPLES = 20


class DataIssue(BaseModel):
    """One problem in a data set, and how Evenhand handled it.

    Cards and JSON output list these under `data_issues`. `inspect --json` also has the messages
    under `notes`.

    Kinds:
        leak: images are repeated, nearly copied or related across splits, or a check has to use
            training images.
        skipped_file: an image is missing, damaged or unlabelled, or a split or list is not used.
        guessed_column: the splits, the classes or the predictions were inferred, and need checking.
        missing_values: labels or predictions are missing, or a cell such as `NA` or -1 may mean
            that.
        value_range: images of more than 8 bits lose most of their contrast on their common scale.
        imbalance: the largest training class has five times the images of the smallest, or more.
        small_group: a group has under 30 test images.
        no_face: a face model finds no face in some held-out images.
        sampled: the search and the metrics use a random sample of a large data set.
    """

    model_config = ConfigDict(frozen=True)

    kind: IssueKind
    message: str
    """Complete sentences. Cards and reports store it, so it has no file names or unused values."""
    count: int
    """The number of affected images or rows."""
    examples: tuple[str, ...] = Field(default=(), exclude=True)
    """One line per affected file. They name the user's files, so they are never serialized."""

    def __str__(self) -> str:
        return "\n  ".join([self.message, *self.examples[:MAX_EXAMPLES]])


class DataIssueWarning(UserWarning):
    """The Python API's warning for a `DataIssue`, which is in the attribute `issue`."""

    def __init__(self, issue: DataIssue) -> None:
        super().__init__(issue)
        self.issue = issue
