"""A run's directory: its config, its state, and the process that owns it."""

import itertools
import os
import re
import secrets
import time
from abc import ABC, abstractmethod
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any, ClassVar, Literal

import psutil
from pydantic import BaseModel, model_validator

from trainer.data.dataset import DATA_PLACEHOLDER, DataConfig
from trainer.data.sources import demo, uploads
from trainer.models.catalogue import RUN_MODELS
from trainer.models.config import TrainConfig
from trainer.models.gallery import make_data_config
from trainer.models.model import Model
from trainer.utils import files, paths, trash
from trainer.utils.errors import EvenhandError
from trainer.utils.progress import CurvePoint

FORMAT_VERSION = 3
Status = Literal["queued", "running", "done", "failed", "cancelled", "dead"]
ACTIVE = ("queued", "running")
MAX_TITLE_LENGTH = 60

_TITLE_FILE = "title.txt"
_DIRECTORY_NAME = re.compile(r"(\d{4})(\d\d)(\d\d)-(\d\d)(\d\d)(\d\d)-(.*)-[0-9a-f]{4}$")


class RunRecord(BaseModel):
    format_version: int = FORMAT_VERSION
    created: float
    config: TrainConfig

    @model_validator(mode="before")
    @classmethod
    def _migrate(cls, fields: dict[str, Any]) -> dict[str, Any]:
        """Convert formats 1 and 2, whose `request` nests the data's source and options."""
        if "request" not in fields:
            return fields
        data = dict(fields["request"]["data"])
        return fields | {"config": fields["request"] | {"data": data.pop("source")} | data}


class RunState(BaseModel):
    status: Status = "queued"
    stage: str = ""
    done: int = 0
    total: int = 0
    seconds_left: float | None = None
    error: str = ""
    notes: list[str] = []
    provisional: str = ""
    """What the search has found so far, until it ends."""
    curves: list[CurvePoint] = []


class Owner(BaseModel):
    """Identifies the process that executes a run."""

    pid: int
    uptime_at_start: float
    created: float | None = None
    """The process's start time. Older runs lack it."""
    queued_at: float

    def is_process(self, process: psutil.Process) -> bool:
        """Return whether `process` is the owner, and not a later process that reuses its PID.

        Setting the clock changes a process's start time on Linux, and its uptime at start on
        Windows, but never both.
        """
        same_uptime = abs(_get_uptime_at_start(process) - self.uptime_at_start) < 2
        return same_uptime or process.create_time() == self.created


@dataclass(frozen=True)
class Job(ABC):
    """The directory of any background job, with its state and its owner."""

    WORKER: ClassVar[str]
    """The module that executes the job."""
    directory: Path

    @property
    def name(self) -> str:
        return self.directory.name

    @property
    def log(self) -> Path:
        return self.directory / "log.txt"

    @property
    @abstractmethod
    def title(self) -> str: ...

    @abstractmethod
    def read_data_config(self) -> DataConfig | None:
        """Return the config of the data set that the job reads, if it reads one."""

    def read_state(self) -> RunState:
        """Return the stored state, with the status "dead" if an active run has no process."""
        # Checked first: a job that ends between the two reads has then written its last state.
        is_alive = self.get_process() is not None
        try:
            state = RunState.model_validate_json((self.directory / "state.json").read_bytes())
        except FileNotFoundError, ValueError:
            state = RunState()
        if state.status in ACTIVE and not is_alive:
            state.status = "dead"
        return state

    def write_state(self, state: RunState) -> None:
        files.write_text(self.directory / "state.json", state.model_dump_json())

    def read_owner(self) -> Owner | None:
        try:
            return Owner.model_validate_json((self.directory / "owner.json").read_bytes())
        except FileNotFoundError, ValueError:
            return None

    def assign_process(self, pid: int, queued_after: float = 0) -> None:
        """Make `pid` the owner, queued later than `queued_after` even if the clock was set back."""
        process = psutil.Process(pid)
        owner = Owner(
            pid=pid,
            uptime_at_start=_get_uptime_at_start(process),
            created=process.create_time(),
            queued_at=max(time.time(), queued_after + 1e-3),
        )
        files.write_text(self.directory / "owner.json", owner.model_dump_json())

    def get_process(self) -> psutil.Process | None:
        """Return the owner's process if it is still running."""
        if owner := self.read_owner():
            with suppress(psutil.Error):
                process = psutil.Process(owner.pid)
                if owner.is_process(process) and process.status() != psutil.STATUS_ZOMBIE:
                    return process
        return None


class Run(Job):
    """A job that trains models."""

    WORKER = "trainer.runs.worker"

    @property
    def title(self) -> str:
        """The display name. A run with no title file is named after its data and start time."""
        with suppress(OSError):
            return (self.directory / _TITLE_FILE).read_text("utf-8", "replace")
        match = _DIRECTORY_NAME.search(self.name)
        return match.expand(r"\7, \1-\2-\3 \4:\5:\6") if match else self.name

    def rename(self, title: str) -> None:
        """Set the display name to `title`. The directory keeps its name, so links stay valid."""
        self.require_existing()
        title = _normalize_title(title)
        if not title:
            raise EvenhandError("A run needs a name.")
        if title != self.title and title in _list_used_titles():
            raise EvenhandError(f"Another task is called {title!r} already.")
        files.write_text(self.directory / _TITLE_FILE, title)

    def require_existing(self) -> None:
        """Raise if the run has been deleted, perhaps by another process."""
        if not self.directory.exists():
            raise EvenhandError(describe_missing_task(self.name))

    @property
    def models(self) -> Path:
        return self.directory / RUN_MODELS

    def read_record(self) -> RunRecord:
        self.require_existing()
        return files.read_versioned(self.directory / "request.json", RunRecord, FORMAT_VERSION)

    def read_data_config(self) -> DataConfig:
        return self.read_record().config


def create_run(config: TrainConfig) -> Run:
    """Create the directory of a run of `config`, owned by this process."""
    config.check()
    data_name = Path(config.data).resolve().stem if isinstance(config.data, str) else ""
    slug = files.make_slug(config.name or data_name)
    name = f"{datetime.now():%Y%m%d-%H%M%S}-{slug}-{secrets.token_hex(2)}"
    directory = paths.get_runs_directory() / name
    with files.create_directory(directory) as temporary:
        record = RunRecord(created=time.time(), config=config)
        (temporary / "request.json").write_text(record.model_dump_json(indent=1), encoding="utf-8")
        (temporary / _TITLE_FILE).write_text(_make_unique_title(config), "utf-8", "replace")
        Run(temporary).assign_process(os.getpid())
    return Run(directory)


def list_runs() -> list[Run]:
    """Return all runs, the newest first."""
    return list(map(Run, reversed(files.list_visible_directories(paths.get_runs_directory()))))


def find_run_of_model(model: Model) -> Run | None:
    return next((run for run in list_runs() if run.models == model.folder.parent), None)


def get_data_config(model: Model) -> DataConfig | None:
    """Return the config that loads the training data of `model`, if its location is known."""
    if run := find_run_of_model(model):
        config = run.read_record().config.get_data_config()
        return None if config.data == DATA_PLACEHOLDER else config
    is_demo = model.card.data.layout == "generated"
    return make_data_config(model.card, demo.NAME) if is_demo else None


def find_run(name: str) -> Run:
    for run in list_runs():
        if run.name == name:
            return run
    raise EvenhandError(f"There is no run {name!r}. `evenhand list` shows them.")


def make_task_slug(name: str) -> str:
    """Return a file name's prefix for the task `name`. For a run, it follows the current title."""
    slugs = {run.name: files.make_slug(run.title) for run in list_runs()}
    if name not in slugs:
        return files.make_slug(Path(name).name)
    slug = slugs.pop(name)
    # Distinct titles can have one slug, as "a b" and "A-B" do.
    is_unique = slug not in slugs.values() and not (paths.SHIPPED_MODELS / slug).exists()
    return slug if is_unique else f"{slug}-{name.rpartition('-')[2]}"


def describe_missing_task(name: str) -> str:
    """Explain why the task `name` has no models: it is unfinished, deleted or unknown."""
    for run in list_runs():
        if run.name == name:
            return f"The run “{run.title}” has no finished model."
    for item in trash.list_items():
        if (item.kind, item.name) == ("run", name):
            title = Run(item.directory).title
            return f"The run “{title}” was deleted. The Runs page can restore it."
    return f"There is no task {name[:100]!r}. It may have been deleted."


def _make_unique_title(config: TrainConfig) -> str:
    """Return `config.name` if it is unused, and otherwise a title such as "pets, run 2"."""
    path = Path(config.data if isinstance(config.data, str) else config.data.name)
    upload = uploads.find_upload(path)
    data_name = upload.rpartition("-")[0] if upload else path.stem
    prefix = _normalize_title(config.name or data_name) or "data"
    used_titles = _list_used_titles()
    if config.name and prefix not in used_titles:
        return prefix
    titles = (f"{prefix}, run {number}" for number in itertools.count(1))
    return next(title for title in titles if title not in used_titles)


def _normalize_title(title: str) -> str:
    return " ".join(title.split())[:MAX_TITLE_LENGTH]


def _list_used_titles() -> set[str]:
    deleted = [Run(item.directory) for item in trash.list_items() if item.kind == "run"]
    shipped = {path.name for path in files.list_visible_directories(paths.SHIPPED_MODELS)}
    return shipped | {run.title for run in (*list_runs(), *deleted)}


def _get_uptime_at_start(process: psutil.Process) -> float:
    return process.create_time() - psutil.boot_time()
