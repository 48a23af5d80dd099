"""A progress bar for work that blocks the page."""

import time
from contextlib import AbstractContextManager

import streamlit as st

from trainer.utils.data_issues import DataIssue
from trainer.utils.progress import Progress
from trainer.utils.text import escape_markdown

_REDRAW_INTERVAL_SECONDS = 0.2


class PageProgress(Progress, AbstractContextManager["PageProgress"]):
    """Shows progress until its context exits, and collects log lines and issues in `messages`."""

    def __init__(self) -> None:
        self._bar = st.empty()
        self._findings_box = st.empty()
        self.messages: list[str] = []
        self._stage = ""
        self._completed, self._total = 0, 1
        self._last_redraw = 0.0

    def start_stage(self, name: str, total: int) -> None:
        self._stage = name
        self._completed, self._total = 0, max(total, 1)
        self._last_redraw = 0.0
        self.advance(0)

    def advance(self, amount: int = 1) -> None:
        self._completed = min(self._completed + amount, self._total)
        if time.monotonic() - self._last_redraw > _REDRAW_INTERVAL_SECONDS:
            label = f"{self._stage}: {self._completed:,} of {self._total:,}"
            self._bar.progress(self._completed / self._total, label)
            self._last_redraw = time.monotonic()

    def log_info(self, text: str) -> None:
        self.messages.append(text)

    def report_issue(self, issue: DataIssue) -> None:
        self.messages.append(str(issue))

    def provisional(self, text: str) -> None:
        if text:
            self._findings_box.info(escape_markdown(text))
        else:
            self._findings_box.empty()

    def close(self) -> None:
        self._bar.empty()
        self._findings_box.empty()

    def __exit__(self, *exception_info: object) -> None:
        self.close()
