"""The Results page: the output of `evenhand compare` and `evenhand study`."""

from functools import partial

import streamlit as st

from streamlit_app import deletion, ui
from trainer.experiments import formats
from trainer.experiments.figures import make_chart
from trainer.experiments.result import delete_result, list_finished, list_names, load_result
from trainer.experiments.studies import STUDIES
from trainer.runs import access


def show_page() -> None:
    st.header("Comparisons and studies")
    directories = list_finished(access.read_directory_list(access.MODELS_VARIABLE))
    if not directories:
        st.info("There are none yet. Run one of these in a terminal, and it appears here.")
        commands = ["evenhand compare demo  # A leaderboard of every method"]
        commands += [f"evenhand study {name} demo  # {STUDIES[name].question}" for name in STUDIES]
        st.code("\n".join(commands), None)
        return
    name = st.selectbox("Result", list(directories))
    ui.set_download_prefix(directories[name].name)
    result = load_result(directories[name])
    st.subheader(ui.escape_markdown(result.title))
    ui.show_caption(result.method)
    ui.show_table(formats.format_rows(result), height="content")
    with st.container(horizontal=True):
        ui.show_csv_button("Download CSV", result.records, "table.csv")
        ui.show_download_button("Download Markdown", formats.to_markdown(result), "table.md")
        ui.show_download_button("Download LaTeX", formats.to_latex(result), "table.tex")
        if name in list_names():
            question = f"Delete the result {name} and its models? {deletion.RESTORE_HINT}"
            deletion.show_button("Delete result", question, partial(delete_result, name))
    for number, figure in enumerate(result.figures, start=1):
        st.altair_chart(make_chart(figure), width="stretch")
        points = [point.model_dump() for point in figure.points]
        file_name = f"figure-{number}.csv"
        ui.show_csv_button("Download data", points, file_name, key=file_name, type="tertiary")
