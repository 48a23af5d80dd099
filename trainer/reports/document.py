"""The report: one self-contained HTML file without scripts."""

import base64
from collections.abc import Mapping
from typing import Any

import vl_convert

from trainer.metrics.measures import Assessment
from trainer.models.assessments import assess_models, list_vanilla_duplicates
from trainer.models.collection import ModelCollection
from trainer.models.data_verdict import assess_training
from trainer.models.gallery import Gallery
from trainer.reports import finding_tables, group_charts, labels, model_tables, summary, verdict
from trainer.reports.charts import Chart
from trainer.reports.image_strips import make_finding_strips
from trainer.reports.rendering import render_template
from trainer.reports.tables import BulletList, drop_empty


def render_models_report(collection: ModelCollection, gallery: Gallery | None = None) -> str:
    """Return the report on `collection`. It embeds example images only if `gallery` is given."""
    assessments, duplicates = assess_models(collection), list_vanilla_duplicates(collection)
    distinct = {name: result for name, result in assessments.items() if name not in duplicates}
    data_verdict = assess_training(collection)
    outcomes = data_verdict.findings if data_verdict else []
    findings = [
        {
            "name": f"{shortcut.number}. {collection.annotations.get_attribute(shortcut).name}",
            "is_rejected": shortcut not in collection.unrejected_shortcuts,
            "is_open": any(item.needs_images for item in outcomes if item.shortcut == shortcut),
            "facts": finding_tables.list_finding_facts(shortcut, collection),
            "chart": group_charts.make_reliance_chart(collection, shortcut, distinct),
            "strips": make_finding_strips(collection, shortcut, gallery),
        }
        for shortcut in collection.shortcuts
    ]
    return _render_report(
        collection.card.task,
        group_charts.index_by_title(distinct),
        card=collection.card,
        summary=summary,
        collection=collection,
        verdict=verdict.describe_training(collection),
        choice=verdict.describe_choice(collection),
        findings=findings,
        has_images=gallery is not None,
        test_table=model_tables.make_test_table(collection),
        selection_table=model_tables.make_selection_table(collection),
        candidates=collection.search and finding_tables.make_candidates_table(collection.search),
    )


def render_audit_report(name: str, assessment: Assessment) -> str:
    metrics = assessment.metrics
    headline = labels.get_headline(metrics)
    text = f"{headline.title}: {labels.format_headline(headline)}. {headline.group_name}".strip()
    gaps = labels.list_coverage_gaps(metrics)
    lists = drop_empty(
        BulletList(verdict.ISSUES_TITLE, [issue.message for issue in metrics.data_issues]),
        BulletList(verdict.UNKNOWNS_TITLE, gaps),
    )
    tables = [model_tables.make_metrics_table({name: metrics}, {})]
    question = "Which group does the model fail?"
    result = verdict.VerdictText(text, bool(gaps), tables, lists, question=question)
    return _render_report(name, {name: assessment}, card=None, verdict=result)


def _render_report(title: str, assessments: Mapping[str, Assessment], **context: Any) -> str:
    first = next(iter(assessments.values()))
    metrics = {name: assessment.metrics for name, assessment in assessments.items()}
    return render_template(
        "report.html",
        encode_chart=_encode_chart,
        title=title,
        first=first,
        group_table=model_tables.make_group_table(metrics),
        skew_chart=group_charts.make_skew_chart(first) if first.train_counts.any() else None,
        accuracy_chart=group_charts.make_accuracy_chart(assessments),
        gap_charts=group_charts.make_gap_charts(assessments),
        **context,
    )


def _encode_chart(chart: Chart, width: int) -> str:
    """Return `chart` as an SVG data URL. A browser runs no script inside an `img` element."""
    config = {"view": {"stroke": None}, "axis": {"labelFontSize": 12}}
    svg = vl_convert.vegalite_to_svg(
        chart.spec | {"width": width, "config": config}, allowed_base_urls=[]
    )
    return "data:image/svg+xml;base64," + base64.b64encode(svg.encode()).decode()
