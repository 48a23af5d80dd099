"""The files that an uploader refused or failed to send, which only the browser knows."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from streamlit_app import components
from trainer.utils.text import format_names


class UploadFailure(NamedTuple):
    id: str
    name: str
    reason: str


def watch_uploader(key: str, is_cumulative: bool = False) -> list[UploadFailure]:
    """Return the failed files that the uploader or container with `key` lists.

    With `is_cumulative`, the result keeps those that are no longer listed.
    """
    data = {"className": "st-key-" + re.sub(r"[^\w-]", "-", key), "isCumulative": is_cumulative}
    state = components.mount_component("upload_errors", f"upload-errors-{key}", data, "failures")
    return [UploadFailure(**failure) for failure in state.get("failures") or ()]


def describe_failures(failures: Sequence[UploadFailure]) -> str:
    if not failures:
        return ""
    names = format_names(failure.name for failure in failures)
    return f"Not uploaded: {names}. {failures[0].reason}"
