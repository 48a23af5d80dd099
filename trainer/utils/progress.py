"""Progress reporting for long operations: the base class, and its terminal implementation."""

import sys
import threading
import warnings
from typing import Any

from pydantic import BaseModel
from tqdm import tqdm

from trainer.utils.data_issues import DataIssue, DataIssueWarning
from trainer.utils.source_hash import PACKAGE_DIRECTORY

_MIN_SECONDS_TO_SHOW = 1


class CurvePoint(BaseModel):
    """One epoch of a learning curve."""

    method: str
    variant: str
    epoch: int
    loss: float
    worst_group: float | None
    """Worst-group accuracy on the validation split."""


class Progress:
    """Warns of data issues and ignores all other events. Subclasses override what they show."""

    def start_stage(self, name: str, total: int) -> None:
        """Begin the stage `name`, which has `total` units of work."""

    def advance(self, amount: int = 1) -> None:
        """Record that `amount` more units of the current stage are complete."""

    def skip(self, amount: int) -> None:
        """Advance by `amount` units that an earlier attempt completed, without timing them."""
        self.advance(amount)

    def log_info(self, text: str) -> None:
        pass

    def report_issue(self, issue: DataIssue) -> None:
        """Warn of `issue`, attributed to the first caller outside this package."""
        warnings.warn(DataIssueWarning(issue), skip_file_prefixes=(str(PACKAGE_DIRECTORY),))

    def provisional(self, text: str) -> None:
        """Show `text` as the interim search result, replacing the last one. "" clears it."""

    def record_curve_point(self, point: CurvePoint) -> None:
        pass

    def close(self) -> None:
        pass


class _ProgressBars(Progress, threading.local):
    """Writes a bar per stage to standard error. Each thread has its own."""

    def __init__(self) -> None:
        self._bar: tqdm | None = None

    def start_stage(self, name: str, total: int) -> None:
        self.close()
        self._bar = tqdm(
            desc=name,
            total=total,
            bar_format="{l_bar}{bar}| {n_fmt}/{total_fmt} [{elapsed}, {remaining} left]",
            **self._get_bar_options(),
        )

    def _get_bar_options(self) -> dict[str, Any]:
        raise NotImplementedError

    def advance(self, amount: int = 1) -> None:
        if self._bar is not None:
            self._bar.update(amount)
            if self._bar.n >= self._bar.total:
                self.close()

    def skip(self, amount: int) -> None:
        if self._bar is not None:
            self._bar.n = self._bar.last_print_n = self._bar.initial = self._bar.n + amount

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None


class InteractiveProgress(_ProgressBars):
    """Shows the bars of long stages in a terminal or a notebook, and nothing in a log."""

    def _get_bar_options(self) -> dict[str, Any]:
        is_interactive = "ipykernel" in sys.modules or (sys.stderr and sys.stderr.isatty())
        return {"disable": not is_interactive, "delay": _MIN_SECONDS_TO_SHOW, "leave": False}


class TerminalProgress(_ProgressBars):
    """Writes progress bars and messages to standard error."""

    def _get_bar_options(self) -> dict[str, Any]:
        return {"mininterval": 0.1 if sys.stderr.isatty() else 10}

    def log_info(self, text: str) -> None:
        tqdm.write(escape_control_characters(text), file=sys.stderr)

    def report_issue(self, issue: DataIssue) -> None:
        self.log_info(f"Warning: {issue}")

    def provisional(self, text: str) -> None:
        if text:
            self.log_info(text)


def escape_control_characters(text: str) -> str:
    """Escape the control characters in `text`, so that a file name cannot inject ANSI codes."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


SILENT, INTERACTIVE = Progress(), InteractiveProgress()
