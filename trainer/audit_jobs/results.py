"""An audit's result as JSON, so that the page shows it without the model or the data."""

import io
from collections.abc import Collection
from typing import NamedTuple

import numpy as np
from PIL import Image
from pydantic import BaseModel, ConfigDict

from trainer.metrics.measures import Assessment
from trainer.reports import group_charts, labels
from trainer.reports.charts import Chart
from trainer.reports.image_strips import Strip
from trainer.reports.sections import Outline, Section
from trainer.reports.tables import Table
from trainer.reports.verdict import VerdictText
from trainer.runs.audits import Audit, AuditRequest
from trainer.utils import files

FORMAT_VERSION = 1
_JPEG_QUALITY = 90


class Tile(NamedTuple):
    title: str
    value: str
    interval: str


class StoredFinding(NamedTuple):
    number: int
    name: str
    is_ambiguous: bool


class _JsonRecord(BaseModel):
    model_config = ConfigDict(
        arbitrary_types_allowed=True, ser_json_bytes="base64", val_json_bytes="base64"
    )


class StoredSection(_JsonRecord):
    title: str
    text: str
    strips: list[tuple[Strip, list[bytes]]]
    """Each strip without its images, and those as JPEG files."""

    def to_section(self) -> Section:
        def load_strips() -> list[Strip]:
            return [
                strip._replace(images=[np.asarray(Image.open(io.BytesIO(jpeg))) for jpeg in jpegs])
                for strip, jpegs in self.strips
            ]

        return Section(self.title, self.text, load_strips)


class StoredOutline(_JsonRecord):
    verdict: str
    sections: list[StoredSection]
    limits: str
    table: list[tuple[str, ...]] | None
    data_verdict: VerdictText | None
    candidates: Table | None

    @classmethod
    def from_outline(cls, outline: Outline) -> StoredOutline:
        sections = [
            StoredSection(title=title, text=text, strips=list(map(_encode_strip, load_strips())))
            for title, text, load_strips in outline.sections
        ]
        return cls.model_validate(outline._asdict() | {"sections": sections})

    def to_outline(self) -> Outline:
        sections = [section.to_section() for section in self.sections]
        return Outline(**dict(self))._replace(sections=sections)


class AuditResult(_JsonRecord):
    """Either an `outline`, or the `warnings`, `tiles` and `charts` of the metrics by group."""

    format_version: int = FORMAT_VERSION
    outline: StoredOutline | None = None
    warnings: list[str] = []
    tiles: list[Tile] = []
    charts: list[Chart] = []
    has_reliance: bool = False
    """Whether the model relies on any of `findings`."""
    findings: list[StoredFinding] = []
    is_repairable: bool = False

    def make_repair_request(self, request: AuditRequest, numbers: Collection[int]) -> AuditRequest:
        """Return the repair that follows the search `request`, for the findings with `numbers`."""
        ambiguous = {item.number for item in self.findings if item.is_ambiguous}
        mitigated = {item.number for item in self.findings} - ambiguous
        accepted, rejected = sorted(ambiguous & {*numbers}), sorted(mitigated - {*numbers})
        update = {"audit_type": "repair", "accepted": tuple(accepted), "rejected": tuple(rejected)}
        return request.model_copy(update=update)


def summarize_assessment(model_name: str, assessment: Assessment) -> AuditResult:
    metrics = assessment.metrics
    headline = labels.get_headline(metrics)
    titles = {
        "average_group_accuracy": labels.get_average_title(metrics),
        "accuracy": f"{metrics.count:,} of {metrics.count + metrics.unanswered:,} images",
    }
    values = [(headline.title, labels.format_headline(headline), headline.interval)]
    values += [
        (title, labels.format_percent(getattr(metrics, field)), metrics.intervals.get(field))
        for field, title in titles.items()
    ]
    issue_messages = [issue.message for issue in metrics.data_issues]
    by_title = {model_name: assessment}
    return AuditResult(
        warnings=[*issue_messages, labels.describe_missing_coverage(metrics)],
        tiles=[Tile(title, value, labels.format_interval(span)) for title, value, span in values],
        charts=[
            group_charts.make_accuracy_chart(by_title),
            *group_charts.make_gap_charts(by_title),
        ],
    )


def write_result(audit: Audit, result: AuditResult) -> None:
    files.write_text(audit.result_file, result.model_dump_json(fallback=np.generic.item))


def read_result(audit: Audit) -> AuditResult:
    return files.read_versioned(audit.result_file, AuditResult, FORMAT_VERSION)


def _encode_strip(strip: Strip) -> tuple[Strip, list[bytes]]:
    return strip._replace(images=()), list(map(_encode_jpeg, strip.images))


def _encode_jpeg(pixels: np.ndarray) -> bytes:
    buffer = io.BytesIO()
    Image.fromarray(pixels).convert("RGB").save(buffer, "JPEG", quality=_JPEG_QUALITY)
    return buffer.getvalue()
