"""A summary of the active jobs, which the dashboard polls."""

import hashlib

from pydantic import BaseModel

from trainer.runs import jobs
from trainer.runs.store import Job, Run, RunState
from trainer.utils import files
from trainer.utils.text import format_duration


class ProgressBar(BaseModel):
    label: str
    fraction: float


class QueueStatus(BaseModel):
    bars: dict[str, ProgressBar]
    """By job name."""
    revision: str
    """Changes when a job is added, starts, ends, or has a new model or provisional finding."""
    curve_length: int
    """The total number of points in the jobs' learning curves."""


def read_queue_status() -> QueueStatus:
    states = {job: job.read_state() for job in jobs.list_active_jobs()}
    milestones = [
        (job.name, state.status, state.provisional, _count_models(job))
        for job, state in states.items()
    ]
    return QueueStatus(
        bars={job.name: make_progress_bar(state) for job, state in states.items()},
        revision=hashlib.sha256(repr(milestones).encode()).hexdigest(),
        curve_length=sum(len(state.curves) for state in states.values()),
    )


def make_progress_bar(state: RunState) -> ProgressBar:
    if state.status == "queued":
        return ProgressBar(label="Queued", fraction=0)
    label = state.stage + (f": {state.done:,} of {state.total:,}" if state.total > 1 else "")
    if state.seconds_left is not None:
        label += f", {format_duration(state.seconds_left)} left"
    return ProgressBar(label=label, fraction=state.done / max(state.total, 1))


def _count_models(job: Job) -> int:
    return len(files.list_visible_directories(job.models)) if isinstance(job, Run) else 0
