"""Waiting for PyTorch, which the first `start.py app` installs while the dashboard already runs."""

import importlib
import os
import sys
from pathlib import Path
from typing import Any

from trainer.utils.errors import EvenhandError

# The file that start.py writes once all is installed. Until then it holds a lock on FILE.lock.
STAMP_VARIABLE = "EVENHAND_INSTALLATION_STAMP"
# The last two look for torch when they are imported, and would remember that it is missing.
_DEFERRED_PACKAGES = ("torch", "torchvision", "timm", "transformers")


def is_complete() -> bool:
    return STAMP_VARIABLE not in os.environ or Path(os.environ[STAMP_VARIABLE]).exists()


def wait_for_installer() -> None:
    """Block until the installation has succeeded or failed."""
    if not is_complete():
        from filelock import FileLock

        with FileLock(f"{os.environ[STAMP_VARIABLE]}.lock"):
            importlib.invalidate_caches()


def defer_torch_imports() -> None:
    """Make each import of `_DEFERRED_PACKAGES` in this process wait for the installer."""

    # A finder in `sys.meta_path` would wait with the global import lock, and block every thread.
    def handle_audit_event(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "import" and arguments[0].partition(".")[0] in _DEFERRED_PACKAGES:
            wait_for_installer()
            if not is_complete():
                raise EvenhandError(
                    "PyTorch could not be installed. The terminal shows the cause. Stop the "
                    "dashboard, and run `python3 start.py app` again."
                )

    if not is_complete():
        sys.addaudithook(handle_audit_event)
