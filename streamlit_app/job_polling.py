"""Live progress without timed reruns: the browser polls a route, and updates the bars itself.

A timed rerun would resend stale widget values, and would make Streamlit delete the files of
downloads that are starting. So the page reruns only when a job's status or results change.
"""

import html

import streamlit as st
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.routing import Route

from streamlit_app import components, ui
from trainer.runs import status
from trainer.runs.store import Job, RunState

_PATH = "/_evenhand/jobs"


def make_route() -> Route:
    def get_status(request: Request) -> JSONResponse:
        return JSONResponse(status.read_queue_status().model_dump())

    return Route(_PATH, get_status)


def start_polling(needs_login: bool, shows_curves: bool) -> None:
    """Poll while a job is active, or always if `needs_login`. Call this before showing any job."""
    queue = status.read_queue_status()
    _mount_poller(
        {
            "url": f".{_PATH}",  # Relative, since a proxy may serve the app under a prefix.
            "isPolling": needs_login or bool(queue.bars),
            "revision": queue.revision,
            "curveLength": queue.curve_length if shows_curves else None,
        }
    )


def show_progress_bar(job: Job, state: RunState) -> None:
    """Show the stage in `state`, with its remaining time and any provisional findings."""
    bar = status.make_progress_bar(state)
    st.html(
        f'<label class="job-progress" data-job="{html.escape(job.name)}">'
        f'<span>{html.escape(bar.label)}</span><progress value="{bar.fraction}"></progress></label>'
    )
    if state.provisional:
        ui.show_info(state.provisional)


@st.fragment  # A fragment's rerun waits for the running script, and does not interrupt it.
def _mount_poller(data: dict[str, object]) -> None:
    if components.mount_component("job_polling", "job-polling", data, "stale").get("stale"):
        st.rerun()
