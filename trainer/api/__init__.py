"""The Python API, which `trainer` re-exports. The commands are thin layers over it.

`data` is the path of a table, a directory or a zip; "demo"; a DataFrame with a column of images; a
torchvision ImageFolder; a Hugging Face data set; or a dict of those by split.

A DataFrame's paths are relative to the working directory. If several columns hold images, the one
named `image` is used. An `ImageFolder`, or a `Subset` of one, is read without its transforms. A
Hugging Face `Dataset` gives its `Image` column, and its `ClassLabel` columns by their names. The
keys of a dict or a `DatasetDict` are the splits.

An image is a path, a PIL image, a file's bytes, or an array or tensor of H×W, H×W×C or C×H×W, with
values from 0 to 255 or from 0 to 1.

Slow functions show progress bars in a terminal or a notebook. `progress=trainer.progress.SILENT`
hides them, and `TerminalProgress()` adds the command's messages. Invalid input raises
`EvenhandError`.
"""

# ruff: noqa: F401
from trainer.api.auditing import audit, find_shortcuts, name_shortcuts, stress
from trainer.api.comparing import compare_models
from trainer.api.repairing import repair_model
from trainer.api.serving import (
    evaluate,
    export,
    picture_table,
    predict,
    prepare,
    recommend,
    report,
    set_threshold,
)
from trainer.api.training import compare, embed, inspect, study, train
from trainer.models.catalogue import load_model
from trainer.models.config import TrainConfig
from trainer.models.mitigation import load_search
from trainer.reports import notebook
