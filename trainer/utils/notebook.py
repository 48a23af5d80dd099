"""The HTML display of results in a notebook. `trainer.reports.notebook` registers the renderers."""

from functools import singledispatch


@singledispatch
def render_html(result: object) -> str | None:
    """Return `result` as HTML, or None to make the notebook show its `repr`."""
    return None


class NotebookResult:
    def _repr_html_(self) -> str | None:
        return render_html(self)
