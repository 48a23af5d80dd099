"""Waterbirds: an ordinary table with a default target, bias and value names.

Waterbirds is recognised by a `metadata.csv` with `y`, `place` and `split`. It defaults to the
target `y` and the bias `place`.
"""

from dataclasses import replace

from trainer.data.source import Source


def apply_defaults(table: Source) -> Source:
    """Return `table` with the Waterbirds defaults if it is that data set's `metadata.csv`."""
    if table.name != "metadata" or not {"y", "place", "split"} <= set(table.columns):
        return table
    return replace(
        table,
        layout="Waterbirds",
        name="waterbirds",
        target="y",
        biases=("place",),
        value_names={
            "y": {"0": "Landbird", "1": "Waterbird"},
            "place": {"0": "Land", "1": "Water"},
        },
        terms="Trained on Waterbirds, made from CUB and Places, which are for non-commercial use.",
    )
