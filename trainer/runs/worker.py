"""Executes a run and records its progress on disk. As a program, it is a background job."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from trainer.models.config import TrainConfig
from trainer.models.model import Model
from trainer.runs import jobs
from trainer.runs.store import Job, Run, RunState, Status
from trainer.training.pipeline import Pipeline
from trainer.utils import installation, option_names
from trainer.utils.data_issues import DataIssue
from trainer.utils.errors import EXPECTED_ERRORS, describe_error
from trainer.utils.progress import SILENT, CurvePoint, Progress

_SECONDS_BETWEEN_WRITES = 0.4
_NICENESS = 10


class RunProgress(Progress):
    """Writes each progress event to the directory of `job`, and forwards it to `delegate`."""

    def __init__(self, job: Job, delegate: Progress) -> None:
        self._job = job
        self._delegate = delegate
        curves = job.read_state().curves
        self._state = RunState(status="running", stage="Reading the data", curves=curves)
        self._stage_start_time = 0.0
        self._timed_step_count = 0  # Excludes skipped steps.
        self._write_state()

    def start_stage(self, name: str, total: int) -> None:
        self._delegate.start_stage(name, total)
        update = {"stage": name, "done": 0, "total": total, "seconds_left": None}
        self._state = self._state.model_copy(update=update)
        self._stage_start_time = time.monotonic()
        self._timed_step_count = 0
        self._write_state()

    def advance(self, amount: int = 1) -> None:
        self._delegate.advance(amount)
        state, now = self._state, time.monotonic()
        state.done = min(state.done + amount, state.total)
        self._timed_step_count += amount
        if self._timed_step_count:
            seconds_per_step = (now - self._stage_start_time) / self._timed_step_count
            state.seconds_left = seconds_per_step * (state.total - state.done)
        if now - self._last_write_time > _SECONDS_BETWEEN_WRITES:
            self._write_state()

    def skip(self, amount: int) -> None:
        self._delegate.skip(amount)
        self._state.done += amount

    def log_info(self, text: str) -> None:
        self._delegate.log_info(text)
        self._state.notes.append(text)

    def report_issue(self, issue: DataIssue) -> None:
        self._delegate.report_issue(issue)
        self._state.notes.append(str(issue))

    def provisional(self, text: str) -> None:
        self._delegate.provisional(text)
        self._state.provisional = text
        self._write_state()

    def record_curve_point(self, point: CurvePoint) -> None:
        # After a restart, `point` replaces its curve's old points from its epoch on.
        self._state.curves = [
            old
            for old in self._state.curves
            if (old.method, old.variant) != (point.method, point.variant) or old.epoch < point.epoch
        ] + [point]

    def finish(self, status: Status, error: str = "") -> None:
        self._state.status, self._state.error = status, error
        # On a full disk the stored state is unchanged, and the run is reported as dead.
        with suppress(OSError):
            self._write_state()

    def _write_state(self) -> None:
        self._job.write_state(self._state)
        self._last_write_time = time.monotonic()


def execute_run(
    run: Run, progress: Progress = SILENT, config: TrainConfig | None = None
) -> dict[str, Model]:
    """Train the models of `run`. `config` replaces the stored config if the data is in memory."""
    with record_job(run, progress) as recorder:
        return Pipeline(recorder).run(
            config or run.read_record().config, run.models, is_run_directory=True
        )


@contextmanager
def record_job(job: Job, progress: Progress) -> Iterator[Progress]:
    """Yield a `RunProgress` for `job`, and record how the block ends as the job's status."""
    recorder = RunProgress(job, progress)
    try:
        yield recorder
    except KeyboardInterrupt:
        recorder.finish("cancelled")
        raise
    except Exception as error:
        message = describe_error(error)
        if not isinstance(error, EXPECTED_ERRORS):
            message = f"Unexpected {type(error).__name__}: {message}"
        recorder.finish("failed", message)
        raise
    recorder.finish("done")


def wait_for_queue(job: Job) -> bool:
    """Block until `job` is first in the queue. Return False if this process does not own it."""
    sys.stdin.read()  # The parent closes it after it has made this process the owner.
    if not _is_owner(job):
        return False
    _lower_priority()
    installation.wait_for_installer()  # ONNX Runtime takes its CUDA libraries from PyTorch.
    while jobs.list_earlier_jobs(job):
        time.sleep(0.5)
    return True


@option_names.use_interface("dashboard")
def main(run: Run) -> None:
    if wait_for_queue(run):
        execute_run(run)


def _is_owner(job: Job) -> bool:
    """Return whether this worker owns `job`, or its parent does: a venv's launcher on Windows."""
    owner, process = job.get_process(), psutil.Process()
    if owner is None or owner not in (process, process.parent()):
        return False
    return job.WORKER in owner.cmdline()


def _lower_priority() -> None:
    """Lower this process's CPU priority, so that the dashboard stays responsive."""
    with suppress(psutil.AccessDenied):  # Its priority is already lower.
        psutil.Process().nice(getattr(psutil, "BELOW_NORMAL_PRIORITY_CLASS", _NICENESS))
    # Linux divides CPU time among sessions first, and each job has its own session.
    with suppress(OSError):
        Path("/proc/self/autogroup").write_text(str(_NICENESS))


if __name__ == "__main__":
    main(Run(Path(sys.argv[1])))
