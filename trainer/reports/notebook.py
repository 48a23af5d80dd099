"""Registers the HTML that a notebook shows for each result: its report, without the page."""

from collections.abc import Callable
from functools import partial
from typing import Any

from trainer.audits.model_comparison import ModelComparison
from trainer.audits.stress import StressResult
from trainer.models.search_result import SearchResult
from trainer.repair.result import RepairResult
from trainer.reports import model_changes, sections
from trainer.utils.notebook import render_html


def _render_fragment(make_outline: Callable[[Any], sections.Outline], result: object) -> str:
    from trainer.reports.rendering import render_template

    return render_template("outline.html", outline=make_outline(result), is_fragment=True)


for _result_type, _make_outline in (
    (SearchResult, sections.make_search_outline),
    (StressResult, sections.make_stress_outline),
    (RepairResult, model_changes.make_repair_outline),
    (ModelComparison, model_changes.make_comparison_outline),
):
    render_html.register(_result_type, partial(_render_fragment, _make_outline))
