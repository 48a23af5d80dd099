"""Creating a file in a subprocess, which keeps torch's 1 GB of memory out of the parent."""

import importlib
import json
import os
import subprocess
import sys
import tempfile
from contextlib import redirect_stdout
from pathlib import Path

from filelock import FileLock

from trainer.utils import files
from trainer.utils.bootstrap import make_module_command
from trainer.utils.errors import EXPECTED_ERRORS, EvenhandError, describe_error
from trainer.utils.progress import Progress


def create_in_subprocess(path: Path, job: str, progress: Progress, *arguments: object) -> Path:
    """Create `path` by running `job` in a subprocess, unless it exists. Return `path`.

    `job` is "module:function" in this package, called with `(destination, progress, *arguments)`.
    `destination` is in a temporary directory, and `arguments` must be JSON-serializable.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_name(f"{path.name}.lock")):
        if not path.exists():
            with (
                files.create_temporary_directory(path) as directory,
                files.create_file(path) as temporary_path,
            ):
                destination = directory / path.name
                _run(json.dumps([job, str(destination), *arguments]), directory, progress)
                destination.replace(temporary_path)
    return path


def _run(request: str, temporary_directory: Path, progress: Progress) -> None:
    """Run the JSON `request` in a subprocess, and forward its events to `progress`."""
    caches = dict.fromkeys(("HF_XET_CACHE", "TORCHINDUCTOR_CACHE_DIR"), str(temporary_directory))
    with (
        tempfile.TemporaryFile("w+", dir=temporary_directory, errors="replace") as log,
        subprocess.Popen(
            make_module_command(__name__, request),
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
            env=os.environ | caches,
        ) as child,
    ):
        assert child.stdout is not None
        for line in child.stdout:
            event, *values = json.loads(line)
            if event == "error":
                raise EvenhandError(values[0])
            getattr(progress, event)(*values)
        if child.wait():
            log.seek(0)
            raise EvenhandError(
                "The backbone could not be converted to ONNX. Check that 2 GB of memory and "
                f"400 MB of disk are free, then try again. It ended with: {log.read()[-400:]}"
            )


class _PipeProgress(Progress):
    """Sends progress events to the parent process, as JSON lines on stdout."""

    def start_stage(self, name: str, total: int) -> None:
        _send_event("start_stage", name, total)

    def advance(self, amount: int = 1) -> None:
        _send_event("advance", amount)


def _send_event(*event: object) -> None:
    print(json.dumps(event), file=sys.__stdout__, flush=True)


def _execute_job(job: str, destination: str, *arguments: object) -> None:
    module_name, function_name = job.split(":")
    try:
        with redirect_stdout(sys.stderr):
            module = importlib.import_module(f"{__package__}.{module_name}")
            getattr(module, function_name)(Path(destination), _PipeProgress(), *arguments)
    except EXPECTED_ERRORS as error:
        _send_event("error", describe_error(error))


if __name__ == "__main__":
    _execute_job(*json.loads(sys.argv[1]))
