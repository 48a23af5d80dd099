"""The generated reference is current, and the manual's relative links resolve."""

import re
from pathlib import Path

import pytest

from scripts import write_reference

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def read_prose(page):
    """Return the text of `page` without its fenced code blocks."""
    return re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)


def list_anchors(page):
    """Return the anchors that GitHub gives to the headings of `page`."""
    headings = re.findall(r"^#+ (.+)$", read_prose(page), re.MULTILINE)
    return [re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings]


def list_broken_links(page):
    broken_links = []
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", read_prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in list_anchors(target)):
            broken_links.append(link)
    return broken_links


def test_the_reference_is_current():
    committed = write_reference.REFERENCE_PATH.read_text(encoding="utf-8")
    assert committed == write_reference.render_reference(), (
        "Run `python -m scripts.write_reference`."
    )


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_and_anchors_resolve(page):
    assert list_broken_links(page) == []


def test_a_missing_file_or_anchor_is_a_broken_link(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("# Is it safe?\n```\n# Code\n```\n[a](#is-it-safe) [b](#code) [c](other.md)")
    assert list_broken_links(page) == ["#code", "other.md"]
