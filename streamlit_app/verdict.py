"""The layout of results that the reports have: a verdict line, tables, lists and image strips."""

from collections.abc import Iterable, Sequence

import streamlit as st

from streamlit_app import ui
from trainer.reports.image_strips import Strip
from trainer.reports.rendering import render_macro, render_template
from trainer.reports.tables import Block, Table
from trainer.reports.verdict import VerdictText


def show_headline(verdict: VerdictText) -> None:
    (st.warning if verdict.is_warning else st.info)(f"**{ui.escape_markdown(verdict.headline)}**")


def show_summary(verdict: VerdictText) -> None:
    """Show the headline and the tables of `verdict`, and its first list: what to do next."""
    show_headline(verdict)
    show_blocks([*verdict.tables, *verdict.lists[:1]])


def show_blocks(blocks: Iterable[Block]) -> None:
    for block in blocks:
        with st.container(gap="xxsmall"):
            st.markdown(f"**{ui.escape_markdown(block.title)}**")
            if isinstance(block, Table):
                show_table(block)
            else:
                ui.show_lines(block.lines)


def show_table(table: Table) -> None:
    _show_macro("render_table", table)


def show_strips(strips: Sequence[Strip]) -> None:
    _show_macro("render_strips", strips)


def _show_macro(name: str, content: object) -> None:
    st.html(f"<style>{render_template('blocks.css')}</style>{render_macro(name, content)}")
