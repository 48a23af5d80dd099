"""The handlers of the commands: `evenhand NAME` calls `run_NAME`, which may return an exit code."""

import json
from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from tqdm import tqdm

from trainer import api
from trainer.audits.diagnosis import Diagnosis
from trainer.cli import formatting
from trainer.cli.launcher import run_app as run_app
from trainer.data.sources import uploads
from trainer.experiments import result
from trainer.methods import registry
from trainer.metrics import gates
from trainer.metrics.groups import Attribute
from trainer.metrics.measures import Metrics
from trainer.models import catalogue, prediction
from trainer.reports import model_changes
from trainer.reports.sections import make_stress_outline
from trainer.runs import audits, jobs, store
from trainer.utils import cache, limits, parallel, trash
from trainer.utils.errors import EvenhandError
from trainer.utils.progress import Progress, escape_control_characters

_MISSED_LIMIT_EXIT_CODE = 3


def run_find(as_json: bool = False, max_reliance: float | None = None, **arguments: Any) -> int:
    if max_reliance is not None and not arguments.keys() & {"model", "predictions"}:
        raise EvenhandError("--max-reliance needs --model or --predictions.")
    search = api.find_shortcuts(**arguments)
    _print(json.dumps(search.to_json()) if as_json else formatting.format_search(search))
    if max_reliance is None or not isinstance(search, Diagnosis):
        return 0
    return _report_missed_limits(search.find_missed_limits(max_reliance), arguments["progress"])


def run_repair(as_json: bool = False, **arguments: Any) -> None:
    repair = api.repair_model(**arguments)
    if as_json:
        _print(json.dumps(repair.to_json()))
    else:
        _print(formatting.format_outline(model_changes.make_repair_outline(repair)))
        _print(f"Wrote {repair.path}." if repair.path else "Nothing was written.")


def run_diff(as_json: bool = False, max_regression: float | None = None, **arguments: Any) -> int:
    comparison = api.compare_models(**arguments)
    if as_json:
        _print(json.dumps(comparison.to_json()))
    else:
        _print(formatting.format_outline(model_changes.make_comparison_outline(comparison)))
    missed = [] if max_regression is None else comparison.find_missed_limits(max_regression)
    return _report_missed_limits(missed, arguments["progress"])


def run_name(**arguments: Any) -> None:
    lines = [f"{shortcut.number}. {shortcut.name}" for shortcut in api.name_shortcuts(**arguments)]
    _print("\n".join(lines) or "No shortcut was found.")


def run_stress(as_json: bool = False, max_flips: float | None = None, **arguments: Any) -> int:
    stress = api.stress(screen=max_flips is None, **arguments)
    if as_json:
        _print(json.dumps(stress.to_json()))
    else:
        _print(formatting.format_outline(make_stress_outline(stress)))
    missed = [] if max_flips is None else stress.find_missed_limits(max_flips)
    return _report_missed_limits(missed, arguments["progress"])


def run_train(**arguments: Any) -> None:
    _print(formatting.format_models(api.train(**arguments)))


def run_compare(**arguments: Any) -> None:
    _print(formatting.format_experiment(api.compare(**arguments)))


def run_study(**arguments: Any) -> None:
    _print(formatting.format_experiment(api.study(**arguments)))


def run_inspect(as_json: bool = False, **arguments: Any) -> None:
    summary = api.inspect(**arguments)
    if as_json:
        print(json.dumps(asdict(summary) | {"target": summary.target.model_dump()}))
    else:
        _print(summary.as_text(None))


def run_predict(model: str, images: list[str], progress: Progress, as_json: bool = False) -> int:
    classifier = catalogue.load_model(model)
    target, has_error = classifier.card.target, False
    for record in prediction.predict_images(classifier, map(Path, images), progress):
        has_error |= "error" in record
        _print(json.dumps(record) if as_json else formatting.format_prediction(target, record))
    return int(has_error)


def run_evaluate(model: str, **arguments: Any) -> int:
    classifier = catalogue.load_model(model)
    inferred = classifier.inferred_groups.attributes if classifier.inferred_groups else ()
    return _report_metrics(api.evaluate, inferred, model=classifier, **arguments)


def run_audit(**arguments: Any) -> int:
    return _report_metrics(api.audit, (), **arguments)


def run_threshold(model: str, threshold: float, progress: Progress) -> None:
    api.set_threshold(model, threshold)
    progress.log_info("Saved. Every prediction, metric and export of this model now uses it.")


def run_export(**arguments: Any) -> None:
    api.export(**arguments)
    _print(arguments["file"])


def run_report(**arguments: Any) -> None:
    api.report(**arguments)
    _print(arguments["file"])


def run_list(progress: Progress) -> None:
    tasks, deleted = catalogue.list_tasks(), trash.list_items()
    sections = {
        "Models": [f"{task.name}/{method}" for task in tasks for method in task.list_methods()],
        "Runs": [f"{run.name}  {run.read_state().status}" for run in store.list_runs()],
        "Audits": [f"{audit.name}  {audit.title}" for audit in audits.list_audits()],
        "Results": result.list_names(),
        "Uploaded data sets": uploads.list_uploads(),
        "Deleted, and still restorable": [f"{item.kind} {item.name}" for item in deleted],
        "Methods": [f"{name:14}{about.summary}" for name, about in registry.list_methods().items()],
        "Cache": [f"{cache.get_size() / limits.MEGABYTE:,.0f} MB"],
    }
    for title, lines in sections.items():
        _print("\n  ".join([title, *(lines or ["none"])]))


def run_delete(category: str, name: str | None, progress: Progress) -> None:
    if category in ("cache", "trash") and name is not None:
        raise EvenhandError(f"`evenhand delete {category}` erases all of it, and takes no name.")
    if category == "cache":
        jobs.delete_cache()
    elif category == "trash":
        trash.erase_all()
    elif name is None:
        raise EvenhandError(f"Name the {category} to delete. `evenhand list` shows them.")
    elif category == "run":
        jobs.delete(store.find_run(name))
    elif category == "audit":
        jobs.delete(audits.find_audit(name))
    elif category == "result":
        result.delete_result(name)
    else:
        jobs.delete_upload(name)
    message = f"Deleted the {category}."
    if category in trash.SOURCE_DIRECTORIES:
        message += f" `evenhand restore` brings it back within {trash.RETENTION_DAYS} days."
    progress.log_info(message)


def run_restore(category: str, name: str, progress: Progress) -> None:
    trash.find_item(category, name).restore()
    progress.log_info(f"Restored the {category}.")


def _report_metrics(
    measure: Callable[..., Metrics],
    inferred: Sequence[Attribute],
    as_json: bool = False,
    min_group_size: int | None = None,
    **arguments: Any,
) -> int:
    """Print the result of `measure(**arguments)`, check its limits, and return the exit code."""
    requested = {gate: arguments.pop(gate) for gate in gates.GATES if gate in arguments}
    metrics = measure(**arguments)
    if as_json:
        _print(json.dumps(metrics.model_dump()))
    else:
        is_inferred = any(attribute.name in metrics.groups[0].bias for attribute in inferred)
        _print(formatting.format_metrics(metrics, is_inferred))
    missed = gates.find_missed_limits(metrics, requested, min_group_size)
    return _report_missed_limits(missed, arguments["progress"])


def _report_missed_limits(messages: list[str], progress: Progress) -> int:
    for message in messages:
        progress.log_info(f"Missed: {message}")
    return _MISSED_LIMIT_EXIT_CODE if messages else 0


def _print(text: str) -> None:
    """Print `text` in the main process only, without breaking a progress bar."""
    if parallel.is_main_process():
        tqdm.write(escape_control_characters(text))
