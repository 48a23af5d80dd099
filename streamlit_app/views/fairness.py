"""The Fairness page: each model's test accuracy by group, with confidence intervals."""

import streamlit as st

from streamlit_app import cards, navigation, selection, ui, verdict
from streamlit_app.views import group_dialog
from trainer.metrics.measures import Assessment
from trainer.models.assessments import assess_models
from trainer.models.collection import ModelCollection
from trainer.models.gains import compute_gain_over_vanilla
from trainer.models.model import Model
from trainer.reports import group_charts, labels, model_tables, summary
from trainer.reports.charts import Chart
from trainer.reports.verdict import describe_training, list_data_issues
from trainer.utils import files

_ACCURACY_TAB = "Accuracy by group"
_SKEW_TAB = "The skew behind it"
_GAPS_TAB = "Bias gaps"


def show_page() -> None:
    collection, models = selection.get_selected_models()
    assessments = {name: assess_models(collection)[name] for name in models}
    first = next(iter(assessments.values()))
    st.header("Which group does each model fail?")
    st.caption(
        f"Measured on {first.metrics.count:,} test images. A group is a class with one value of "
        "each possible shortcut, and a line is a 95% interval."
    )
    cautions = [*list_data_issues(collection), *labels.list_coverage_gaps(first.metrics)]
    if collection.has_inferred_groups:
        cautions.append(labels.INFERRED)
    elif not first.biases:
        cautions.append(labels.ONLY_CLASSES)
    if (result := describe_training(collection)).is_warning and collection.search:
        verdict.show_headline(result)
    if cautions:
        with st.expander(
            f"Cautions about these figures: {len(cautions)}", icon=":material/warning:"
        ):
            ui.show_lines(cautions)
    _show_tabs(collection, assessments)
    _show_headline_cards(collection, models)
    cards.show_recommendation_reason(collection, models)
    ui.show_caption(collection.card.terms)


@selection.make_fragment
def _show_tabs(collection: ModelCollection, assessments: dict[str, Assessment]) -> None:
    """Show the chart tabs. Only the open one is rendered, since charts dominate browser time."""
    by_title = group_charts.index_by_title(assessments)
    titles = [_ACCURACY_TAB, _SKEW_TAB]
    if gap_charts := group_charts.make_gap_charts(by_title):
        titles.append(_GAPS_TAB)
    title_by_slug = {files.make_slug(title): title for title in titles}
    open_title = title_by_slug.get(st.query_params.get("tab", ""), _ACCURACY_TAB)
    st.session_state.tab = open_title
    tabs = st.tabs(
        titles,
        key="tab",
        on_change=lambda: navigation.update_params(tab=files.make_slug(st.session_state.tab)),
    )
    with tabs[titles.index(open_title)]:
        if open_title == _ACCURACY_TAB:
            chart_title = "Accuracy by group (click a dot for more)"
            ui.show_chart(
                group_charts.make_accuracy_chart(by_title, chart_title, clickable=True),
                f"groups/{st.session_state.task}",
                lambda point: group_dialog.open_dialog(assessments, point["model"], point["row"]),
            )
            group_dialog.show_group_selector(assessments)
        elif open_title == _SKEW_TAB:
            ui.show_chart(group_charts.make_skew_chart(next(iter(assessments.values()))))
        else:
            _show_gap_charts(gap_charts)
        ui.show_definitions(summary.get_meanings(collection))
    group_dialog.show_pending_dialog(collection, assessments)


@st.fragment
def _show_gap_charts(charts: list[Chart]) -> None:
    """Show the first two of `charts`, and offer the others, which measure proxy swaps."""
    st.subheader("How much does each bias still matter?")
    _show_chart_pair(charts[:2])
    if charts[2:] and st.toggle("Show how much the proxies carry"):
        _show_chart_pair(charts[2:])


def _show_chart_pair(charts: list[Chart]) -> None:
    for column, chart in zip(st.columns(2, gap="large"), charts, strict=False):
        with column:
            ui.show_chart(chart)


def _show_headline_cards(collection: ModelCollection, models: dict[str, Model]) -> None:
    """Show the worst-group accuracy of each of `models`, and its gain over vanilla."""
    for name, model in cards.iter_model_cards(collection, models, "headline"):
        metrics = assess_models(collection)[name].metrics
        headline = labels.get_headline(metrics, collection.has_inferred_groups)
        gain = compute_gain_over_vanilla(collection, name)
        delta = None
        # With a threshold, the gain is not the difference between the accuracies on the cards.
        if gain and not gain.excludes_thresholds:
            delta = f"{100 * gain.worst_group:+.1f} on vanilla"
        is_significant = gain and (gain.is_clear or gain.is_loss)
        value = labels.format_headline(headline)
        st.metric(headline.title, value, delta, delta_color="normal" if is_significant else "off")
        average = labels.format_percent(metrics.average_group_accuracy)
        average_interval = labels.format_interval(metrics.intervals.get("average_group_accuracy"))
        lines = [
            headline.group_name,
            f"95% interval: {labels.format_interval(headline.interval)}",
            f"{labels.get_average_title(metrics)}: {average} ({average_interval})",
            model_tables.describe_threshold_effect(collection, name),
        ]
        st.caption("  \n".join(ui.escape_markdown(line) for line in lines if line))
        cards.show_onnx_button(model)
