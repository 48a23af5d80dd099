"""An audit's directory: a job that checks or repairs a user's model, with its request and files."""

import os
import re
import secrets
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from trainer.data.dataset import DataConfig, DataOptions
from trainer.runs.store import Job
from trainer.utils import files, paths
from trainer.utils.errors import EvenhandError
from trainer.utils.limits import MAX_IMAGE_SIZE, MIN_IMAGE_SIZE

FORMAT_VERSION = 1
type AuditType = Literal["search", "stress", "groups", "repair"]

_TYPE_TITLES = {
    "search": "shortcuts",
    "stress": "stress test",
    "groups": "groups",
    "repair": "repair",
}
_DIRECTORY_NAME = re.compile(r"\d{8}-\d{6}-(\d+)-[0-9a-f]{4}$")


class ModelSpec(BaseModel):
    """A model to audit: an uploaded ONNX file or table of predictions, or a stored model."""

    model_config = ConfigDict(frozen=True)

    name: str
    format: Literal["onnx", "table", "stored"]
    location: str
    """An upload's id, or a stored model's directory."""
    classes: tuple[str, ...] = ()
    input_format: dict[str, Any] = {}
    """The fields of `InputFormat` that the user set."""
    column: str | None = None
    """A table's column of predictions."""


class AuditRequest(BaseModel):
    model_config = ConfigDict(frozen=True)

    format_version: int = FORMAT_VERSION
    audit_type: AuditType
    model: ModelSpec
    data: DataConfig | None = None
    table_labels: DataOptions | None = None
    """Without `data`, how to read the labels from the table of predictions."""
    suggest_names: bool = False
    search_size: int | None = Field(default=None, ge=MIN_IMAGE_SIZE, le=MAX_IMAGE_SIZE)
    accepted: tuple[int, ...] = ()
    rejected: tuple[int, ...] = ()
    """For a repair, the numbers of the findings that the user accepted and rejected."""

    def describe_data(self) -> str:
        """Return a line that names the data and its labels."""
        options = self.data or self.table_labels or DataOptions()
        source = (
            f"Data: {Path(str(self.data.data)).name}" if self.data else "The table's own labels"
        )
        biases = ", ".join([*(options.biases or ()), *options.bias_text])
        return f"{source}. Target: {options.target}." + (f" Biases: {biases}." if biases else "")


class Audit(Job):
    WORKER = "trainer.audit_jobs.worker"

    @property
    def number(self) -> int:
        return _parse_number(self.name)

    @property
    def title(self) -> str:
        with suppress(EvenhandError):
            request = self.read_request()
            return f"{request.model.name}, {_TYPE_TITLES[request.audit_type]} (audit {self.number})"
        return f"Audit {self.number}"

    @property
    def model_file(self) -> Path:
        """The copy of the uploaded ONNX file or table."""
        is_onnx = self.read_request().model.format == "onnx"
        return self.directory / ("model.onnx" if is_onnx else "predictions")

    @property
    def repaired_file(self) -> Path:
        return self.directory / "repaired.onnx"

    @property
    def result_file(self) -> Path:
        return self.directory / "result.json"

    @property
    def report_file(self) -> Path:
        return self.directory / "report.html"

    def require_existing(self) -> None:
        if not self.directory.exists():
            raise EvenhandError(f"Audit {self.number} was deleted. The Runs page can restore it.")

    def read_request(self) -> AuditRequest:
        self.require_existing()
        return files.read_versioned(self.directory / "request.json", AuditRequest, FORMAT_VERSION)

    def read_data_config(self) -> DataConfig | None:
        return self.read_request().data


def create_audit(request: AuditRequest, model_file: bytes | Path | None) -> Audit:
    """Create the directory of `request` with a copy of `model_file`, owned by this process."""
    deleted = paths.get_trash_directory().glob("audit/*")
    names = [path.name for path in (*paths.get_audits_directory().glob("*"), *deleted)]
    number = max(map(_parse_number, names), default=0) + 1
    name = f"{datetime.now():%Y%m%d-%H%M%S}-{number}-{secrets.token_hex(2)}"
    audit = Audit(paths.get_audits_directory() / name)
    with files.create_directory(audit.directory) as directory:
        (directory / "request.json").write_text(request.model_dump_json(indent=1), "utf-8")
        temporary = Audit(directory)
        if isinstance(model_file, Path):
            files.link_or_copy(model_file, temporary.model_file)
        elif model_file is not None:
            temporary.model_file.write_bytes(model_file)
        temporary.assign_process(os.getpid())
    return audit


def list_audits() -> list[Audit]:
    """Return all audits, the newest first."""
    directories = files.list_visible_directories(paths.get_audits_directory())
    return sorted(map(Audit, directories), key=lambda audit: -audit.number)


def find_audit(name: str) -> Audit:
    for audit in list_audits():
        if audit.name == name:
            return audit
    raise EvenhandError(f"There is no audit {name!r}. `evenhand list` shows them.")


def _parse_number(directory_name: str) -> int:
    match = _DIRECTORY_NAME.search(directory_name)
    return int(match[1]) if match else 0
