"""The sidebar's cards for active and recently ended jobs."""

import streamlit as st

from streamlit_app import job_polling, navigation, ui
from trainer.runs import jobs, store
from trainer.runs.store import ACTIVE, Job, Run, RunState
from trainer.utils import option_names


def show_job_cards() -> None:
    """Show a card for each watched job. Only the latest successful run's stays, until selected."""
    active_jobs = jobs.list_active_jobs()
    watched_jobs = _get_watched_jobs()
    watched_jobs += [job for job in reversed(active_jobs) if job not in watched_jobs]
    finished_runs = [run for run in list_watched_runs() if run.read_state().status == "done"]
    for run in finished_runs:
        if run != finished_runs[-1] or run.name == st.session_state.task:
            watched_jobs.remove(run)
    for job in list(watched_jobs):
        if job not in active_jobs and job.name == st.query_params.get("audit"):
            watched_jobs.remove(job)  # The Audit page shows its outcome.
            continue
        with st.container(border=True, gap="xsmall"):
            if job in active_jobs:
                ui.show_caption(job.title)
                job_polling.show_progress_bar(job, job.read_state())
                show_cancel_button(job, "sidebar")
            else:
                _show_outcome(job)


def list_watched_runs() -> list[Run]:
    """Return the training runs that have a card, oldest first."""
    return [job for job in _get_watched_jobs() if isinstance(job, Run)]


def watch_job(job: Job) -> None:
    """Give `job` a card, even if it ends before the next rerun."""
    if job not in _get_watched_jobs():
        _get_watched_jobs().append(job)


def show_status(job: Job, state: RunState, stop_note: str = "") -> None:
    """Show the progress of `job`, or why it stopped. `stop_note` follows any cause but an error."""
    if state.status in ACTIVE:
        job_polling.show_progress_bar(job, state)
    elif state.status == "failed":
        ui.show_error(option_names.translate_message(state.error))
    elif state.status == "cancelled":
        st.caption(f"Cancelled. {stop_note}")
    elif state.status == "dead":
        st.warning(f"This job's process ended before it had finished. {stop_note}")


def show_cancel_button(job: Job, key_prefix: str) -> None:
    if st.button("Cancel", key=f"{key_prefix}/cancel/{job.name}"):
        with ui.show_errors():
            jobs.cancel(job)
            st.rerun()


def _get_watched_jobs() -> list[Job]:
    return st.session_state.setdefault("watched_jobs", [])


def _show_outcome(job: Job) -> None:
    state, is_run = job.read_state(), isinstance(job, Run)
    hint = " Runs can carry it on." if is_run else ""
    if not job.directory.exists():
        reason = store.describe_missing_task(job.name) if is_run else f"{job.title} was deleted."
        ui.show_caption(reason)
    elif state.status == "done":
        ui.show_caption(f"“{job.title}” has finished.")
        label = "Use the new models" if is_run else "See the result"
        if st.button(label, key=f"new/{job.name}", type="primary"):
            if is_run:
                navigation.open_page("Shortcuts", job.name)
            navigation.open_page("Audit", st.query_params.get("task"), audit=job.name)
    elif state.status == "cancelled":
        ui.show_caption(f"“{job.title}” was cancelled.{hint}")
    else:
        reason = option_names.translate_message(state.error) or f"It is {state.status}.{hint}"
        ui.show_error(f"“{job.title}” stopped. {reason}")
    if st.button("Dismiss", key=f"dismiss/{job.name}", type="tertiary"):
        _get_watched_jobs().remove(job)
        st.rerun()
