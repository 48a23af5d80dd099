"""After kills, full disks and concurrent processes, every visible model is complete."""

import errno
import itertools
import os
import shutil
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
from helpers import QUICK, SHAPE_FLAGS, make_command, run_cli, wait_until, write_shapes

import trainer
from trainer.data.sources import demo, uploads
from trainer.encoders import runtime
from trainer.models import model
from trainer.models.config import TrainConfig
from trainer.runs import jobs, store
from trainer.utils import files
from trainer.utils.errors import EvenhandError

OPTIONS = {"target": "shape", "biases": ["background", "colour"]}
BLANK_COUNT = 4  # The out-of-distribution detector embeds blank images once per encoder.
MINIMAL_SETTINGS = {"epochs": 1, "steps_per_epoch": 2}


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def count_verified_models(output_directory, expected_models):
    """Assert that each visible model has the bytes of its expected model, and count them."""
    directories = files.list_visible_directories(output_directory)
    for directory in directories:
        expected = read_files(expected_models[directory.name].folder)
        assert read_files(directory) == expected, directory
    return len(directories)


@pytest.fixture
def batch_sizes(monkeypatch):
    """The number of images in each backbone call."""
    sizes = []
    run_file = runtime.run_file

    def run_and_record(graph, pixels, *arguments, **options):
        sizes.append(len(pixels))
        return run_file(graph, pixels, *arguments, **options)

    monkeypatch.setattr(runtime, "run_file", run_and_record)
    return sizes


@pytest.fixture(scope="module")
def publication(shapes, tiny_encoder, tmp_path_factory):
    """Train one model, and record the call that published it so that tests can repeat that step."""
    train = partial(
        trainer.train,
        shapes,
        **OPTIONS,
        methods=["reweight"],
        backbone=tiny_encoder,
        settings=QUICK["settings"],
    )
    with mock.patch.object(model, "publish", wraps=model.publish) as spy:
        models = train(out=tmp_path_factory.mktemp("published"))
    (_, *arguments), options = spy.call_args

    def publish(output_directory):
        model.publish(output_directory / "reweight", *arguments, **options)

    flags = [*SHAPE_FLAGS, "--method=reweight", "--backbone", tiny_encoder]
    flags += [f"--set={name}={value}" for name, value in QUICK["settings"].items()]
    cli_arguments = ["train", shapes, *flags]
    return SimpleNamespace(models=models, train=train, publish=publish, cli_arguments=cli_arguments)


def run_until_write(function, output_directory, write_index):
    """Call `function(output_directory)` in a fork that is killed at write `write_index`.

    Return the fork's exit code, which is 0 if it finishes in fewer writes.
    """
    write_indices = itertools.count()

    def kill_at_write(event, values):
        is_write = event in ("os.rename", "os.mkdir", "os.link")
        is_write |= event == "open" and values[1] != "r"
        if is_write and next(write_indices) == write_index:
            os.kill(os.getpid(), signal.SIGKILL)

    if (process_id := os.fork()) == 0:
        try:
            sys.addaudithook(kill_at_write)
            function(output_directory)
            os._exit(0)
        finally:
            os._exit(1)
    return os.waitstatus_to_exitcode(os.waitpid(process_id, 0)[1])


@pytest.mark.skipif(sys.platform != "linux", reason="It forks.")
@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_a_kill_at_any_write_leaves_only_complete_models(publication, tmp_path):
    for write_index in itertools.count():
        output_directory = tmp_path / str(write_index)
        exit_code = run_until_write(publication.publish, output_directory, write_index)
        model_count = count_verified_models(output_directory, publication.models)
        if exit_code != -signal.SIGKILL:
            break
    assert (exit_code, model_count) == (0, 1)
    assert write_index > len(read_files(publication.models["reweight"].folder))

    output_directory = tmp_path / str(write_index // 2)
    assert [path.name[0] for path in output_directory.iterdir()] == ["."]
    publication.train(out=output_directory)
    assert count_verified_models(output_directory, publication.models) == 1
    assert [path.name for path in output_directory.iterdir()] == ["reweight"]


def test_a_rerun_reuses_the_cached_features_of_a_killed_run(shapes, home, tmp_path, batch_sizes):
    flags = ["--target", "shape", "--method", "vanilla", "--size", "84"]

    def count_cached_embeddings():
        with closing(sqlite3.connect(home / "cache/pictures.sqlite", timeout=60)) as cache:
            query = "SELECT count(*) FROM entries WHERE length(value) = 2 * 3840"
            return (
                cache.execute("SELECT 1 FROM sqlite_master").fetchone()
                and cache.execute(query).fetchone()[0]
            )

    with subprocess.Popen(
        make_command("train", shapes, *flags), stderr=subprocess.DEVNULL
    ) as process:
        wait_until(lambda: (home / "cache/pictures.sqlite").exists() and count_cached_embeddings())
        process.kill()
    assert [run.read_state().status for run in store.list_runs()] == ["dead"]
    cached_count = count_cached_embeddings()
    options = {"size": 84, "settings": MINIMAL_SETTINGS, "out": tmp_path / "out"}
    trainer.train(shapes, target="shape", methods=["vanilla"], **options)
    assert 0 < sum(batch_sizes) - BLANK_COUNT == 144 - cached_count < 144


def test_a_full_disk_at_every_flush_leaves_no_partial_model(publication, tmp_path):
    disk_full = OSError(errno.ENOSPC, "No space left on device")
    for flush_count in range(len(read_files(publication.models["reweight"].folder))):
        with (
            mock.patch("os.fsync", side_effect=[*[None] * flush_count, disk_full]),
            pytest.raises(OSError, match="No space"),
        ):
            publication.publish(tmp_path)
        assert not list(tmp_path.iterdir())
    with mock.patch("os.fsync", side_effect=disk_full), pytest.raises(OSError, match="No space"):
        publication.train(out=tmp_path)
    assert not list(tmp_path.iterdir())


def test_a_full_cache_is_reported_and_recovers(publication, home, tmp_path):
    connect = sqlite3.connect

    def connect_with_quota(path, **options):
        connection = connect(path, **options)
        if path.is_relative_to(home):
            connection.execute("PRAGMA max_page_count = 10")
        return connection

    with mock.patch("sqlite3.connect", connect_with_quota):
        result = run_cli(*publication.cli_arguments, "--out", tmp_path / "out")
    assert result.returncode == 1
    assert "Free some disk space" in result.stderr.splitlines()[-1]
    publication.train(out=tmp_path / "out")
    assert count_verified_models(tmp_path / "out", publication.models) == 1


def test_two_commands_at_once_share_a_cache_and_an_output_directory(publication, home, tmp_path):
    train = make_command(*publication.cli_arguments, "--out", tmp_path / "out")
    processes = [
        subprocess.Popen(train, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
        for _ in range(2)
    ]
    errors = [process.communicate()[1] for process in processes]
    assert [process.returncode for process in processes] == [0, 0], errors
    assert count_verified_models(tmp_path / "out", publication.models) == 1


def test_out_never_replaces_a_model(publication, tmp_path):
    publication.publish(tmp_path)
    with pytest.raises(EvenhandError, match="already exists"):
        publication.train(seed=1, out=tmp_path)
    assert count_verified_models(tmp_path, publication.models) == 1
    other = publication.train(seed=1, out=tmp_path / "other")
    assert other["reweight"].head.graph != publication.models["reweight"].head.graph


def test_the_cache_is_keyed_by_image_content_and_settings(home, tmp_path, batch_sizes):
    table = write_shapes(tmp_path / "data")

    def count_embedded_images(**overrides):
        batch_sizes.clear()
        options = QUICK | {"settings": MINIMAL_SETTINGS} | overrides
        trainer.train(table, target="shape", methods=["vanilla"], **options)
        return sum(batch_sizes)

    assert (count_embedded_images(), count_embedded_images()) == (144 + BLANK_COUNT, 0)
    image_path = table.parent / "images/1.png"
    before = image_path.stat()
    demo.draw_shape("disc", "dots", "blue", seed=1).save(image_path)
    os.utime(image_path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert (count_embedded_images(), count_embedded_images(size=42)) == (1, 144 + BLANK_COUNT)
    table = table.parent.rename(tmp_path / "moved") / table.name
    assert count_embedded_images() == 0


def test_jobs_queue_outlive_their_parent_and_can_be_cancelled_or_restarted(
    shapes, tiny_encoder, home
):
    def make_config(source, settings=MINIMAL_SETTINGS):
        options = {"target": "shape", "methods": ["vanilla"], "backbone": str(tiny_encoder)}
        return TrainConfig(data=str(source), settings=settings, **options)

    endless = make_config(shapes, {"epochs": 10_000, "steps_per_epoch": 200})
    program = (
        "import sys; from trainer.runs import jobs; "
        "jobs.submit(jobs.TrainConfig.model_validate_json(sys.argv[1]))"
    )
    subprocess.run([sys.executable, "-c", program, endless.model_dump_json()], check=True)
    (first,) = store.list_runs()
    try:
        assert jobs.submit(endless) == first  # As after a double click.
        with Path(shutil.make_archive(home / "shapes", "zip", shapes.parent)).open("rb") as file:
            upload = uploads.save_upload([("shapes.zip", file)])
        second = jobs.submit(make_config(upload / "shapes.csv"))
        with pytest.raises(EvenhandError, match="using this data"):
            jobs.delete_upload(upload.name)
        second.get_process().kill()
        wait_until(lambda: second.read_state().status == "dead")
        jobs.restart(second)

        wait_until(lambda: first.read_state().curves)
        assert (first.read_state().status, second.read_state().status) == ("running", "queued")
        assert first.read_state().seconds_left > 0
        group = Path(f"/proc/{first.get_process().pid}/autogroup")
        if group.exists():  # Without this, Linux gives the job as much CPU as the whole desktop.
            assert group.read_text().endswith("nice 10\n")
        with pytest.raises(EvenhandError, match="using the cache"):
            jobs.delete_cache()
    finally:
        jobs.cancel(first)
    assert (first.read_state().status, first.get_process()) == ("cancelled", None)
    wait_until(lambda: second.read_state().status not in store.ACTIVE)
    assert second.read_state().status == "done"
    assert trainer.load_model(f"{second.name}/vanilla").card.method == "vanilla"

    jobs.delete_upload(upload.name)
    failed = jobs.submit(make_config(upload))
    wait_until(lambda: failed.read_state().status not in store.ACTIVE)
    assert "no file or directory" in failed.read_state().error
    jobs.delete(failed)
    assert (set(store.list_runs()), uploads.list_uploads()) == ({first, second}, [])
