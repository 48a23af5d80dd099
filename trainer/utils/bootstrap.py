"""Start-up of Evenhand's own processes: `python -P bootstrap.py MODULE [ARGUMENT ...]`.

It acts as `python -m MODULE`, but loads `trainer` by file location, because the user's project may
have a `trainer.py` on `sys.path`. It must therefore import only the standard library.
"""

import importlib.util
import runpy
import sys
import warnings
from pathlib import Path


def make_module_command(module_name: str, *arguments: str) -> list[str]:
    """Return the command line that runs `module_name` of this installation in a new process."""
    return [sys.executable, "-P", __file__, module_name, *arguments]


def load_package(package_name: str) -> None:
    """Import this installation's top-level package `package_name`, whatever is on `sys.path`."""
    path = Path(__file__).resolve().parents[2] / package_name / "__init__.py"
    spec = importlib.util.spec_from_file_location(package_name, path)
    assert spec is not None and spec.loader is not None
    sys.modules[package_name] = package = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(package)


def ignore_decoder_warnings() -> None:
    """Hide warnings about large images, malformed EXIF and nonstandard DICOM headers.

    The filter is process-wide, so only the command, the dashboard and their subprocesses call this.
    """
    warnings.filterwarnings("ignore", module=r"(PIL|pydicom)\b")


if __name__ == "__main__":
    load_package("trainer")
    from trainer.utils.installation import defer_torch_imports

    defer_torch_imports()
    ignore_decoder_warnings()
    runpy.run_module(sys.argv.pop(1), run_name="__main__", alter_sys=True)
