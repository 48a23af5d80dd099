"""Starts, queues, cancels and deletes background jobs, which outlive the dashboard."""

import shutil
import subprocess
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import psutil
from filelock import FileLock

from trainer.data.dataset import DATA_PLACEHOLDER
from trainer.data.sources import uploads
from trainer.methods import registry
from trainer.models.card import Card
from trainer.models.catalogue import Task
from trainer.models.config import TrainConfig
from trainer.models.model import Model
from trainer.runs import audits, store
from trainer.runs.audits import Audit, AuditRequest
from trainer.runs.store import ACTIVE, Job, Run
from trainer.shortcuts.findings import Shortcut
from trainer.training.plan import drop_removed_settings, is_current
from trainer.utils import bootstrap, cache, files, paths, trash
from trainer.utils.errors import EvenhandError


def submit(config: TrainConfig, finished: Sequence[Model] = ()) -> Run:
    """Queue a run of `config` that starts with copies of the `finished` models.

    If an active run has the same `config`, as after a double click, return that run instead.
    """
    with _lock_queue():
        for job in list_active_jobs():
            if isinstance(job, Run) and job.read_record().config == config:
                return job
        run = store.create_run(config)
        for model in finished:
            with files.create_directory(run.models / model.folder.name) as temporary_directory:
                shutil.copytree(model.folder, temporary_directory, dirs_exist_ok=True)
        _launch_worker(run, store.RunState())
    return run


def submit_audit(request: AuditRequest, model_file: bytes | Path | None) -> Audit:
    """Queue `request` with a copy of `model_file`, unless an active audit has the same request."""
    with _lock_queue():
        for job in list_active_jobs():
            if isinstance(job, Audit) and job.read_request() == request:
                return job
        audit = audits.create_audit(request, model_file)
        _launch_worker(audit, store.RunState())
    return audit


def retrain(run: Run, rejected: tuple[int, ...], accepted: tuple[int, ...] = ()) -> Run:
    """Submit `run` again with `rejected` and `accepted` shortcuts, reusing unaffected models."""
    config = drop_removed_settings(_read_repeatable_config(run))
    names = Task(run.name, run.models).list_methods()
    methods = config.methods or tuple(names)
    searching = {registry.get_name(m) for m in methods if registry.get_about(m).uses_search}
    # Without bias labels, a card's metrics are grouped by the findings, which the decisions change.
    # An outdated model may have split the data differently, and a run's models must share splits.
    reusable = [
        model
        for model in (Model(run.models / name) for name in names)
        if model.card.biases and model.card.method not in searching and is_current(model.card)
    ]
    methods = tuple(dict.fromkeys([*methods, registry.DEFAULT_LABEL_FREE]))
    update = {"rejected": rejected, "accepted": accepted, "methods": methods}
    return submit(config.model_copy(update=update), reusable)


def apply_decision(run: Run, card: Card, shortcut: Shortcut, is_shortcut: bool) -> Run:
    """Retrain `run` with `shortcut` accepted or rejected, keeping the other decisions in `card`."""
    rejected = set(card.rejected) - {shortcut.number}
    accepted = set(card.accepted) - {shortcut.number}
    if not is_shortcut:
        rejected.add(shortcut.number)
    elif shortcut.doubt:
        accepted.add(shortcut.number)
    return retrain(run, tuple(sorted(rejected)), tuple(sorted(accepted)))


def restart(run: Run) -> None:
    """Resume `run` unless it is active. Its finished models and cached features are reused."""
    _read_repeatable_config(run)
    with _lock_queue():
        state = run.read_state()
        if state.status not in ACTIVE:
            _launch_worker(run, store.RunState(curves=state.curves))


def list_earlier_jobs(job: Job) -> list[Job]:
    """Return the active jobs that were queued before `job`."""
    with _lock_queue():
        times = _read_queue_times()
    return [other for other in times if job in times and times[other] < times[job]]


def list_active_jobs() -> list[Job]:
    """Return the queued and running jobs, the newest first."""
    all_jobs = sorted([*store.list_runs(), *audits.list_audits()], key=lambda job: job.name)
    return [
        job for job in reversed(all_jobs) if job.get_process() and job.read_state().status in ACTIVE
    ]


def cancel(job: Job) -> None:
    """Kill the worker of `job` and its children, if it is active."""
    process = job.get_process()
    if process is None or job.read_state().status not in ACTIVE:
        return
    with suppress(psutil.NoSuchProcess):  # Any of the processes may exit meanwhile.
        if job.WORKER not in process.cmdline():
            raise EvenhandError("This run belongs to a command or a script. Stop it there.")
        processes = [process, *process.children(recursive=True)]
        for member in processes:
            with suppress(psutil.NoSuchProcess):
                member.kill()  # Safe at any moment, since every write is atomic.
        psutil.wait_procs(processes, timeout=3)
    state = job.read_state()
    if state.status == "dead":
        job.write_state(state.model_copy(update={"status": "cancelled"}))


def delete(job: Run | Audit) -> None:
    """Cancel `job`, and move its directory to the trash."""
    job.require_existing()
    cancel(job)
    trash.move_to_trash("run" if isinstance(job, Run) else "audit", job.name)


def delete_upload(name: str) -> None:
    """Move the uploaded data set `name` to the trash. Raise if an active job reads it."""
    directory = uploads.get_upload_directory(name)
    for job in list_active_jobs():
        config = job.read_data_config()
        if config and files.is_inside(Path(str(config.data)), directory):
            raise EvenhandError(f"The job “{job.title}” is using this data. Cancel it first.")
    uploads.delete_upload(name)


def delete_cache() -> None:
    """Erase the cache. Raise if any job is active."""
    if active := list_active_jobs():
        raise EvenhandError(f"The job “{active[0].title}” is using the cache. Cancel it first.")
    cache.clear()


def _read_repeatable_config(run: Run) -> TrainConfig:
    """Return the config of `run`, or raise if its data was in memory or in a deleted upload."""
    config = run.read_record().config
    if config.data == DATA_PLACEHOLDER:
        raise EvenhandError(
            "This run's data was in memory, so only the program that had it can train on it again."
        )
    uploads.require_existing(Path(str(config.data)))
    return config


def _lock_queue() -> FileLock:
    paths.get_runs_directory().mkdir(parents=True, exist_ok=True)
    return FileLock(paths.get_runs_directory() / ".queue.lock")


def _read_queue_times() -> dict[Job, float]:
    """Return the time at which each active job was queued."""
    owners = {job: job.read_owner() for job in list_active_jobs()}
    return {job: owner.queued_at for job, owner in owners.items() if owner}


def _launch_worker(job: Job, state: store.RunState) -> None:
    """Start a detached worker for `job` at the end of the queue, with the initial `state`."""
    last_queue_time = max(_read_queue_times().values(), default=0)
    try:
        with job.log.open("ab") as log:
            child = subprocess.Popen(
                bootstrap.make_module_command(job.WORKER, str(job.directory)),
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                start_new_session=True,
                # With no console at all, the Python behind a venv's launcher would open a window.
                creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
            )
    except OSError:
        (job.directory / "owner.json").unlink(missing_ok=True)
        raise
    assert child.stdin is not None
    with child.stdin:  # The worker waits until its stdin is closed.
        job.assign_process(child.pid, last_queue_time)
        job.write_state(state)
    threading.Thread(target=child.wait, daemon=True).start()
