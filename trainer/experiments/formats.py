"""A result as files: CSV, Markdown, LaTeX and SVG."""

import re
from pathlib import Path

from trainer.experiments.result import RESULT_FILE, ExperimentResult
from trainer.utils import files
from trainer.utils.text import escape_markdown, to_csv

_LATEX_ESCAPES = {
    **{symbol: f"\\{symbol}" for symbol in "&%$#_{}"},
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"},
    **{"±": r"$\pm$", "·": r"$\cdot$", "<": "$<$", ">": "$>$", "|": "$|$", "[": "{[}"},
}
_NUMERIC = re.compile(r"[\d.,± ()+-]*")


def format_rows(result: ExperimentResult) -> list[list[str]]:
    """Return the table of `result` as strings, with the header first."""
    header = list({name: None for row in result.table for name in row})
    return [header, *([str(row.get(name, "")) for name in header] for row in result.table)]


def to_markdown(result: ExperimentResult) -> str:
    header, *rows = (
        [cell if _NUMERIC.fullmatch(cell) else escape_markdown(cell) for cell in row]
        for row in format_rows(result)
    )
    return "".join(f"| {' | '.join(row)} |\n" for row in (header, ["---"] * len(header), *rows))


def to_latex(result: ExperimentResult) -> str:
    rows, escapes = format_rows(result), str.maketrans(_LATEX_ESCAPES)
    header, *body = (" & ".join(cell.translate(escapes) for cell in row) + r" \\" for row in rows)
    opening = r"\begin{tabular}{" + "l" * len(rows[0]) + "}"
    lines = [opening, r"\hline", header, r"\hline", *body, r"\hline", r"\end{tabular}"]
    return "\n".join(lines) + "\n"


def write_files(result: ExperimentResult, directory: Path) -> None:
    import vl_convert

    from trainer.experiments.figures import make_chart

    files.write_bytes(directory / "table.csv", to_csv(result.records))
    files.write_text(directory / "table.md", to_markdown(result))
    files.write_text(directory / "table.tex", to_latex(result))
    for number, figure in enumerate(result.figures, start=1):
        specification = make_chart(figure).properties(width=560).to_dict()
        svg = vl_convert.vegalite_to_svg(specification, allowed_base_urls=[])
        files.write_text(directory / f"figure-{number}.svg", svg)
    # Written last, since this file marks the result as finished.
    files.write_text(directory / RESULT_FILE, result.model_dump_json(indent=1))
