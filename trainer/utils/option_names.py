"""The spelling of each option in the command, the Python API and the dashboard, for messages."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Literal, get_args

Interface = Literal["command", "python", "dashboard"]

_SPELLINGS = {
    "target": ("--target", "target=", "under Target"),
    "biases": ("--bias COLUMN", "biases=", "under Biases"),
    "bins": ("--bin COL=30,50", "bins={COL: [30, 50]}", "under Cut into bands"),
    "id_column": ("--id", "id_column=", "under Keep together by"),
    "table": ("give its path", "give its path", "give its path, or pick it under Table"),
    "prediction": ("--prediction", "prediction=", "under Column of predictions"),
    "classes": ("--classes", "classes=", "under Classes"),
    "resize": ("--resize", "resize=", "under Resize by"),
    "size": ("--size", "size=", "under Size"),
    "normalise": ("--normalise", "normalise=", "under Scale pixels as"),
    "mean and std": ("--mean and --std", "mean= and std=", "under More"),
    "bgr": ("--bgr", "bgr=", "under Blue comes first"),
    "accepted": ("--accept", "accepted=", "under Findings to remove"),
    "fine_tune": ("--fine-tune", "fine_tune=", "in Python or the command"),
    "elsewhere": ("choose another --out", "choose another out=", "start a new run"),
}
_active_interface: ContextVar[Interface] = ContextVar("interface", default="python")


@contextmanager
def use_interface(interface: Interface) -> Iterator[None]:
    """Within the block, messages name options as `interface` does."""
    token = _active_interface.set(interface)
    try:
        yield
    finally:
        _active_interface.reset(token)


def format_option(name: str) -> str:
    """Spell the option `name` for the active interface, as in `--target` or `target=`."""
    return _SPELLINGS[name][get_args(Interface).index(_active_interface.get())]


def translate_message(message: str) -> str:
    """Respell the options in `message`, which any interface may have stored, for the active one."""
    for name, spellings in _SPELLINGS.items():
        for spelling in spellings:
            message = message.replace(f"({spelling})", f"({format_option(name)})")
    return message
