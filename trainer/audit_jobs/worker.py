"""Executes an audit or a repair, and stores its result. As a program, it is a background job."""

import sys
from pathlib import Path
from typing import Any

from trainer import api
from trainer.api.predictors import open_predictions
from trainer.audit_jobs import results
from trainer.audit_jobs.results import AuditResult, StoredFinding, StoredOutline
from trainer.audits import evaluation
from trainer.audits.input_format import InputFormat
from trainer.audits.onnx_model import OnnxPredictor
from trainer.audits.predictions import read_predictions
from trainer.data.source import Source
from trainer.data.sources.discovery import read_source
from trainer.encoders.runtime import check_self_contained
from trainer.models.model import Model
from trainer.reports import model_changes, sections
from trainer.reports.rendering import render_template
from trainer.reports.sections import Outline
from trainer.runs import worker
from trainer.runs.audits import Audit, AuditRequest, ModelSpec
from trainer.utils import files, option_names
from trainer.utils.data_issues import DataIssue
from trainer.utils.errors import convert_validation_errors
from trainer.utils.progress import Progress


class _MutedProgress(Progress):
    def report_issue(self, issue: DataIssue) -> None:
        """Ignore `issue`, which the job's state records."""


@option_names.use_interface("dashboard")
def execute_audit(audit: Audit) -> None:
    """Write the result and the report of `audit`, and for a successful repair the new model."""
    with worker.record_job(audit, _MutedProgress()) as progress:
        request = audit.read_request()
        if request.audit_type == "groups":
            result = _evaluate_groups(audit, request, progress)
        elif request.audit_type == "search":
            result = _find_shortcuts(audit, request, progress)
        elif request.audit_type == "stress":
            result = _run_stress_test(audit, request, progress)
        else:
            result = _repair_model(audit, request, progress)
        results.write_result(audit, result)


def open_onnx_model(model: ModelSpec, content: bytes) -> OnnxPredictor:
    """Return the predictor of the ONNX file `content`. Raise if `model` describes it wrongly."""
    with convert_validation_errors():
        input_format = InputFormat(**model.input_format)
    return OnnxPredictor(check_self_contained(content, model.name), input_format, model.classes)


def _open_model(audit: Audit, model: ModelSpec) -> Model | OnnxPredictor:
    if model.format == "stored":
        return Model(Path(model.location))
    return open_onnx_model(model, audit.model_file.read_bytes())


def _read_table(audit: Audit, model: ModelSpec) -> Source:
    return read_predictions(model.name, audit.model_file.read_bytes(), model.column)


def _find_shortcuts(audit: Audit, request: AuditRequest, progress: Progress) -> AuditResult:
    spec = request.model
    model = None if spec.format == "table" else _open_model(audit, spec)
    diagnosis: Any = api.find_shortcuts(
        request.data,
        model=model,
        predictions=None if model else _read_table(audit, spec),
        prediction=spec.column,
        classes=spec.classes,
        search_size=request.search_size,
        words=request.suggest_names,
        progress=progress,
    )
    shortcuts = [*diagnosis.shortcuts, *diagnosis.other_shortcuts]
    return AuditResult(
        outline=_store_outline(audit, sections.make_search_outline(diagnosis)),
        has_reliance=bool(diagnosis.shortcuts),
        findings=[StoredFinding(item.number, item.name, not item.countered) for item in shortcuts],
        is_repairable=isinstance(model, OnnxPredictor) and not model.is_export,
    )


def _run_stress_test(audit: Audit, request: AuditRequest, progress: Progress) -> AuditResult:
    model = _open_model(audit, request.model)
    result = api.stress(model, request.data, search_size=request.search_size, progress=progress)
    return AuditResult(outline=_store_outline(audit, sections.make_stress_outline(result)))


def _repair_model(audit: Audit, request: AuditRequest, progress: Progress) -> AuditResult:
    result = api.repair_model(
        audit.model_file,
        request.data,
        classes=request.model.classes,
        out=audit.repaired_file,
        search_size=request.search_size,
        accepted=request.accepted,
        rejected=request.rejected,
        words=request.suggest_names,  # It changes the search, and so the findings' numbers.
        progress=progress,
        **request.model.input_format,
    )
    return AuditResult(outline=_store_outline(audit, model_changes.make_repair_outline(result)))


def _evaluate_groups(audit: Audit, request: AuditRequest, progress: Progress) -> AuditResult:
    from trainer.reports import document

    spec, config = request.model, request.data
    options = config.get_options() if config else request.table_labels
    assert options is not None
    source = read_source(config.data, config.confine_to, progress) if config else None
    if spec.format == "table":
        table = _read_table(audit, spec)
        predictor, source = open_predictions(
            table, source, options, spec.column, spec.classes, progress
        )
    else:
        predictor = open_onnx_model(spec, audit.model_file.read_bytes())
    assert source is not None
    assessment = evaluation.assess(predictor, source, options, progress)
    files.write_text(audit.report_file, document.render_audit_report(spec.name, assessment))
    return results.summarize_assessment(spec.name, assessment)


def _store_outline(audit: Audit, outline: Outline) -> StoredOutline:
    """Write the report of `outline`, and return its stored form. The images are loaded once."""
    stored = StoredOutline.from_outline(outline)
    report = render_template("outline.html", title=audit.title, outline=stored.to_outline())
    files.write_text(audit.report_file, report)
    return stored


if __name__ == "__main__" and worker.wait_for_queue(job := Audit(Path(sys.argv[1]))):
    execute_audit(job)
