"""Run titles, and process identity under a launcher or a changed clock."""

import shutil
import sys
import time
from pathlib import Path
from unittest.mock import Mock

import psutil
import pytest
from helpers import wait_until

from trainer.models.config import TrainConfig
from trainer.runs import jobs, store
from trainer.utils.errors import EvenhandError


def test_run_titles_are_unique(home):
    runs = [
        store.create_run(TrainConfig(data="demo", name=n)) for n in (None, None, "mine", "cars")
    ]
    assert [run.title for run in runs] == ["demo, run 1", "demo, run 2", "mine", "cars, run 1"]
    with pytest.raises(EvenhandError, match="called 'mine' already"):
        runs[0].rename(" mine ")
    runs[1].write_state(store.RunState(status="done"))
    jobs.delete(runs[1])
    assert store.create_run(TrainConfig(data="demo")).title == "demo, run 3"
    with pytest.raises(EvenhandError, match="“demo, run 2” was deleted"):
        runs[1].read_record()


def test_a_run_with_no_title_file_is_named_after_its_data_and_time(home):
    shutil.copytree(Path(__file__).with_name("stored") / "1", home, dirs_exist_ok=True)
    assert [run.title for run in store.list_runs()] == ["demo, 2027-01-02 12:00:00"]


@pytest.mark.skipif(sys.platform == "win32", reason="On Windows, every job has a launcher.")
def test_a_job_starts_behind_a_launcher_with_another_process_id(home, tmp_path, monkeypatch):
    launcher = tmp_path / "python"
    launcher.write_text(f'#!/bin/sh\n"{sys.executable}" "$@"\nexit $?\n')
    launcher.chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(launcher))
    run = jobs.submit(TrainConfig(data=str(tmp_path / "absent")))
    wait_until(lambda: run.read_state().status not in store.ACTIVE)
    assert "no file or directory" in run.read_state().error


@pytest.mark.parametrize("system", ["Linux", "Windows"])
def test_a_changed_clock_leaves_a_job_alive_and_a_reused_id_does_not(system, home, monkeypatch):
    """The boot time moves with the clock. A process's start does so on Linux, not on Windows."""
    run = store.create_run(TrainConfig(data="demo"))
    start, boot = psutil.Process().create_time(), psutil.boot_time()
    shifted_start = start + 3600 if system == "Linux" else start
    monkeypatch.setattr(psutil, "boot_time", lambda: boot + 3600)
    monkeypatch.setattr(psutil.Process, "create_time", lambda _: shifted_start)
    assert run.read_state().status == "queued"
    monkeypatch.setattr(psutil.Process, "create_time", lambda _: start + 60)
    assert run.read_state().status == "dead"


def test_setting_the_clock_back_keeps_the_queue_order(home, monkeypatch):
    first = store.create_run(TrainConfig(data="demo"))
    get_time = time.time
    monkeypatch.setattr(time, "time", lambda: get_time() - 3600)
    second = jobs.submit(TrainConfig(data="demo", seed=1))
    try:
        assert jobs.list_earlier_jobs(second) == [first]
    finally:
        jobs.cancel(second)


def test_cancel_kills_the_other_children_if_one_has_exited(home, monkeypatch):
    run = store.create_run(TrainConfig(data="demo"))
    exited, running = Mock(**{"kill.side_effect": psutil.NoSuchProcess(1)}), Mock()
    worker = Mock(cmdline=lambda: [run.WORKER], children=lambda recursive: [exited, running])
    monkeypatch.setattr(store.Job, "get_process", lambda _: None if worker.kill.called else worker)
    monkeypatch.setattr(psutil, "wait_procs", Mock())
    jobs.cancel(run)
    assert running.kill.called and run.read_state().status == "cancelled"
