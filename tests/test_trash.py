"""Deleting runs, results and uploads to the trash, and restoring them."""

import io
import time

import pytest
from helpers import QUICK
from pages import click_button, create_finished_run, get_visible_text, open_app

import trainer
from trainer.cli import main
from trainer.data.sources import uploads
from trainer.experiments import result
from trainer.runs import jobs, store
from trainer.utils import files, trash


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.fixture
def directories(shapes, home):
    options = {"target": "shape", "methods": ["vanilla"], **QUICK}
    trainer.train(shapes, **options)
    trainer.compare(shapes, seeds=1, tune=False, **options)
    return {
        "run": store.list_runs()[0].directory,
        "result": next(iter(result.list_finished().values())),
        "upload": uploads.save_upload([("a.txt", io.BytesIO(b"content"))]),
    }


def test_each_category_is_restored_intact_until_it_expires(directories, home, monkeypatch, capsys):
    for category, directory in directories.items():
        expected = read_files(directory)
        assert main(["delete", category, directory.name]) == 0
        assert not directory.exists()
        assert main(["restore", category, directory.name]) == 0
        assert read_files(directory) == expected
        main(["delete", category, directory.name])

    now = time.time()
    monkeypatch.setattr(time, "time", lambda: now + 6.9 * 86_400)
    main(["list"])
    assert f"upload {directories['upload'].name}" in capsys.readouterr().out
    monkeypatch.setattr(time, "time", lambda: now + 7.1 * 86_400)
    assert main(["restore", "run", directories["run"].name]) == 1
    assert files.compute_directory_size(home / "trash") == 0


def test_a_restore_replaces_nothing_and_the_trash_can_be_emptied(home):
    directory = uploads.save_upload([("a.txt", io.BytesIO(b"old"))])
    uploads.delete_upload(directory.name)
    files.write_text(directory / "a.txt", "new")
    assert main(["restore", "upload", directory.name]) == 1
    assert main(["delete", "trash"]) == 0
    assert list(read_files(home).values()).count(b"old") == 0
    assert (directory / "a.txt").read_text() == "new"


def test_emptying_the_trash_erases_exactly_the_items_that_its_confirmation_lists(home):
    *named_runs, later_run = (create_finished_run(data="demo", name=f"run {n}") for n in range(12))
    for run in named_runs:
        jobs.delete(run)
    app = click_button(open_app("runs"), "Empty the trash")
    confirmation = next(
        line for line in get_visible_text(app).splitlines() if line.startswith("Erase")
    )

    # Another session deletes one run, restores a second, and restores and deletes a third.
    jobs.delete(later_run)
    for run in named_runs[:2]:
        trash.find_item("run", run.name).restore()
    jobs.delete(named_runs[1])
    click_button(app, "Yes, delete")

    assert {item.name for item in trash.list_items()} == {later_run.name, named_runs[1].name}
    assert store.list_runs() == named_runs[:1]
    assert all(f"'run {n}'" in confirmation for n in range(11))
