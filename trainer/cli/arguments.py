"""The command-line parser. Each `dest` is a parameter of the command's handler or API function."""

import shlex
from argparse import SUPPRESS, ArgumentParser, ArgumentTypeError
from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from trainer.data.dataset import LABEL_OPTIONS, DataOptions
from trainer.experiments.studies import STUDIES
from trainer.methods.about import Number
from trainer.metrics.gates import DEFAULT_MIN_GROUP_SIZE, GATES
from trainer.models.config import TrainConfig
from trainer.utils.devices import DEVICES
from trainer.utils.options import list_options

_DATA = "a table (CSV, Excel, JSON Lines, Parquet), a directory, a zip or tar of either, or `demo`"
_MODEL = "a model directory, or a name such as smiling/echoes"
_EXTERNAL_MODEL = "an ONNX classifier, or a timm or transformers model's hub name or directory"
_ANY_MODEL = f"{_EXTERNAL_MODEL}; or {_MODEL}"
_THRESHOLD = "of two classes, choose the second when its probability is over P"
_OPTIONS = {option.name: option for option in list_options(TrainConfig)}
_DATA_OPTIONS = DataOptions.model_fields.keys()


def parse_arguments(argv: Sequence[str] | None) -> dict[str, Any]:
    """Return `command` and the arguments in `argv`. Repeated NAME=VALUE options become dicts."""
    return {
        name: dict(value) if name in _OPTIONS and _OPTIONS[name].container is dict else value
        for name, value in vars(build_parser().parse_args(argv)).items()
    }


def build_parser() -> ArgumentParser:
    parser = ArgumentParser(
        prog="evenhand",
        description="Show the shortcut an image classifier took, and train one that avoids it.",
        suggest_on_error=True,
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def add_command(name: str, summary: str) -> ArgumentParser:
        # With SUPPRESS, an omitted option keeps the default of the Python API.
        return commands.add_parser(
            name, help=summary, description=summary, argument_default=SUPPRESS
        )

    app = add_command("app", "open the dashboard")
    app.add_argument("--port", type=_parse_port, help="default 8501, or the next free one")
    app.add_argument("--host", help="default 127.0.0.1; any other address needs the access token")
    for flag, dest, summary in (
        ("--data-root", "data_roots", "read data on this machine only under DIR (repeatable)"),
        ("--models", "model_directories", "also show what `--out DIR` wrote (repeatable)"),
    ):
        app.add_argument(flag, dest=dest, metavar="DIR", type=Path, action="append", help=summary)
    app.add_argument(
        "--no-browser", dest="open_browser", action="store_false", help="do not open a tab"
    )

    find = add_command("find", "search a data set, or a model, for shortcuts")
    find.add_argument("data", metavar="DATA", help=_DATA)
    _add_options(find, _DATA_OPTIONS - {"bias_text"})
    _add_options(
        find, ("preset", "backbone", "framing", "embed_all", "seed"), "the search's features"
    )
    add = find.add_mutually_exclusive_group().add_argument
    add("--model", metavar="MODEL", help=f"measure what it relies on: {_ANY_MODEL}")
    add("--predictions", metavar="TABLE", help="the same, from a model's predictions")
    _add_input_arguments(find, "; with no model or predictions, the backbone's")
    _add_search_size_argument(find)
    _add_prediction_argument(find)
    find.add_argument("--words", action="store_true", help="search and name by words; 813 MB, once")
    _add_phrase_argument(find)
    find.add_argument("--out", metavar="TABLE.csv", help="also write each image's attribute values")
    find.add_argument("--report", metavar="FILE.html", help="also write the galleries")
    summary = (
        "the exit status is 3 if a reliance is higher or cannot be measured, if too few held-out "
        "images conflict with a finding, or if the model is near chance or may have memorised the "
        "images"
    )
    find.add_argument("--max-reliance", type=_parse_fraction, metavar="FRACTION", help=summary)
    _add_json_argument(find)

    repair = add_command("repair", "remove the data's shortcuts from a model of your own")
    repair.add_argument("model", metavar="MODEL", help=_EXTERNAL_MODEL)
    repair.add_argument("data", metavar="DATA", help=_DATA)
    summary = "a new .onnx file, or a new directory for a timm or transformers model"
    repair.add_argument("--out", metavar="FILE", required=True, help=summary)
    summary = "train the whole network, and not only its last layer; not for ONNX"
    repair.add_argument("--fine-tune", action="store_true", help=summary)
    _add_options(repair, _DATA_OPTIONS - {"bias_text"})
    search_options = ("backbone", "framing", "seed", "words", "accepted", "rejected")
    _add_options(repair, search_options, "the search")
    _add_input_arguments(repair)
    _add_search_size_argument(repair)
    repair.add_argument("--report", metavar="FILE.html", help="also write the images that changed")
    _add_json_argument(repair)

    diff = add_command("diff", "compare two models on the same images, by group")
    diff.add_argument("first", metavar="FIRST", help=f"{_ANY_MODEL}; or a predictions table")
    diff.add_argument("second", metavar="SECOND", help="the same, for the later model")
    diff.add_argument("data", metavar="DATA", help=_DATA)
    _add_options(diff, LABEL_OPTIONS)
    _add_input_arguments(diff)
    _add_search_size_argument(diff)
    summary = "the model's options that differ for SECOND, as in --second-options='--size 224'"
    diff.add_argument("--second-options", type=_parse_input_options, metavar="TEXT", help=summary)
    summary = (
        "the exit status is 3 if the accuracy of any group, however small, drops by more, or if no "
        "image conflicts with a bias or finding"
    )
    diff.add_argument("--max-regression", type=_parse_fraction, metavar="FRACTION", help=summary)
    diff.add_argument("--report", metavar="FILE.html", help="also write the images that changed")
    _add_json_argument(diff)

    name = add_command("name", "suggest names for the shortcuts that trained models found")
    name.add_argument("models", metavar="MODELS", help="a task's name or directory")
    name.add_argument("data", metavar="DATA", nargs="?", help="a run records its own")
    _add_phrase_argument(name)

    stress = add_command("stress", "edit images, and count the predictions that flip")
    stress.add_argument("model", metavar="MODEL", help=_ANY_MODEL)
    stress.add_argument("data", metavar="DATA", help=f"{_DATA}; or unlabelled images")
    _add_options(stress, ("target", "bins", "embed_all"))
    _add_input_arguments(stress)
    _add_search_size_argument(stress)
    stress.add_argument("--pictures", type=int, metavar="COUNT", help="for each edit; default 96")
    stress.add_argument("--report", metavar="FILE.html", help="also write images before and after")
    summary = (
        "the exit status is 3 if any edit flips more or has under 30 images, or if under five "
        "predictions are outside the commonest class; every edit is then made in full, "
        "and every image is searched"
    )
    stress.add_argument("--max-flips", type=_parse_fraction, metavar="SHARE", help=summary)
    _add_json_argument(stress)

    train = add_command("train", "train a model per method")
    _add_training_arguments(train)
    train.add_argument("--out", metavar="DIR", help="default: a new run, shown in the dashboard")
    train.add_argument("--table", metavar="FILE.csv", help="also write every image's results")

    predict = add_command("predict", "classify images")
    predict.add_argument("model", metavar="MODEL", help=_MODEL)
    predict.add_argument("images", metavar="IMAGE_OR_FOLDER", nargs="+")
    _add_json_argument(predict, "print one object per line and image")

    evaluate = add_command("evaluate", "measure a model by group")
    evaluate.add_argument("model", metavar="MODEL", help=_MODEL)
    evaluate.add_argument("data", metavar="DATA", help=_DATA)
    _add_options(evaluate, LABEL_OPTIONS)
    _add_metric_arguments(evaluate)

    add = add_command("threshold", "save a decision threshold with a model").add_argument
    add("model", metavar="MODEL", help=_MODEL)
    add("threshold", type=_parse_fraction, metavar="P", help=f"{_THRESHOLD}; 0.5 resets")

    audit = add_command("audit", "measure by group a model that was not trained here")
    audit.add_argument("model", metavar="MODEL", help=f"{_EXTERNAL_MODEL}; or a predictions table")
    audit.add_argument("data", metavar="DATA", nargs="?", help="a table with its labels needs none")
    _add_options(audit, LABEL_OPTIONS)
    _add_input_arguments(audit)
    _add_prediction_argument(audit)
    audit.add_argument("--report", metavar="FILE.html", help="also write the charts")
    _add_metric_arguments(audit)

    report = add_command("report", "write a task's results as one HTML file")
    report.add_argument("models", metavar="MODELS", help="a task's name or directory, or one model")
    report.add_argument("file", metavar="FILE.html", nargs="?", default="report.html")
    summary = "add galleries from the training data; a run records its own"
    report.add_argument("--pictures", metavar="DATA", nargs="?", const=True, help=summary)

    export = add_command("export", "write a model as one self-contained ONNX file")
    export.add_argument("model", metavar="MODEL", help=_MODEL)
    export.add_argument("file", metavar="FILE.onnx")
    export.add_argument("--threshold", type=_parse_fraction, metavar="P", help=_THRESHOLD)

    compare = add_command("compare", "run methods by seeds, and rank them")
    study = add_command("study", "draw one of the papers' analyses")
    study.add_argument("study", metavar="STUDY", help=", ".join(STUDIES))
    for experiment in (compare, study):
        _add_training_arguments(experiment)
        experiment.add_argument("--seeds", type=int, metavar="COUNT", help="default 3")
        experiment.add_argument("--out", metavar="DIR", help="default: shown in the dashboard")

    inspect = add_command("inspect", "summarise a data set, without training")
    inspect.add_argument("data", metavar="DATA", help=_DATA)
    _add_options(inspect, _DATA_OPTIONS)
    inspect.add_argument("--sides", metavar="FILE.html", help="show the values of each --bias-text")
    _add_json_argument(inspect)

    add_command("list", "list models, runs, uploaded data sets, methods and the cache")

    delete = add_command("delete", "delete a run, audit, result or upload, the cache or the trash")
    delete.add_argument("category", choices=("run", "audit", "result", "upload", "cache", "trash"))
    delete.add_argument("name", metavar="NAME", nargs="?", default=None)

    restore = add_command("restore", "bring back a deleted run, audit, result or data set")
    restore.add_argument("category", choices=("run", "audit", "result", "upload"))
    restore.add_argument("name", metavar="NAME")

    for computing_command in (
        app,
        find,
        repair,
        diff,
        name,
        stress,
        train,
        predict,
        evaluate,
        audit,
        compare,
        study,
        inspect,
    ):
        summary = "where networks run; default auto: a GPU that works, or else the CPU"
        computing_command.add_argument("--device", choices=DEVICES, help=summary)
    return parser


def _add_training_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("data", metavar="DATA", help=_DATA)
    _add_options(parser, _DATA_OPTIONS)
    _add_options(parser, _OPTIONS.keys() - _DATA_OPTIONS, "training")


def _add_options(
    parser: ArgumentParser, names: Collection[str], title: str = "reading the data"
) -> None:
    """Add the fields of `TrainConfig` that are in `names`, as the argument group `title`."""
    group = parser.add_argument_group(title)
    for option in (option for name, option in _OPTIONS.items() if name in names):
        summary, metavar = option.help.replace("%", "%%"), option.metavar or None
        add = partial(group.add_argument, dest=option.name, help=summary)
        if option.type is bool:
            add(option.flag, action="store_true")
        elif option.container:
            parse = option.type
            if option.container is dict:
                parse = _parse_setting if option.type == Number else _parse_named_numbers
            summary += " (repeatable)"
            add(option.flag, action="append", type=parse, metavar=metavar, help=summary)
        else:
            add(option.flag, type=option.type, choices=option.choices or None, metavar=metavar)
        if option.off:
            value: object = [] if option.container else False
            add(option.off, action="store_const", const=value, help=f"opposite of {option.flag}")


def _add_input_arguments(parser: ArgumentParser, suffix: str = "") -> None:
    """Add `--classes` and the fields of `InputFormat`. `suffix` extends two of the help texts."""
    add = parser.add_argument_group("the model").add_argument
    add("--classes", nargs="+", metavar="CLASS", help="in the order of its outputs")
    summary = "crop keeps the centre, as torchvision does; pad and face are Evenhand's framings"
    add("--resize", choices=("stretch", "crop", "pad", "face"), help=summary)
    add("--crop-share", type=float, metavar="SHARE", help="what crop keeps; default 0.875")
    add("--size", type=int, metavar="PIXELS", help=f"for a model that takes any size{suffix}")
    scalings = ("imagenet", "0..1", "-1..1", "0..255")
    add("--normalise", "--normalize", choices=scalings, help=f"how pixels are scaled{suffix}")
    for flag in ("--mean", "--std"):
        add(flag, type=float, nargs="+", metavar="N", help="for pixels from 0 to 1")
    add("--bgr", action="store_true", help="blue comes first, as in OpenCV; --mean stays R G B")


def _add_search_size_argument(parser: ArgumentParser) -> None:
    summary = "the backbone's image size, as `train --size`"
    parser.add_argument("--search-size", type=int, metavar="PIXELS", help=summary)


def _add_prediction_argument(parser: ArgumentParser) -> None:
    summary = "a table's classes, or probabilities of the second"
    parser.add_argument("--prediction", metavar="COL", help=summary)


def _add_phrase_argument(parser: ArgumentParser) -> None:
    summary = 'one of your own for the names, as in "tool: a blue clamp" (repeatable)'
    parser.add_argument("--phrase", dest="phrases", action="append", metavar="TEXT", help=summary)


def _add_metric_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--threshold", type=_parse_fraction, metavar="P", help=_THRESHOLD)
    _add_json_argument(parser)
    description = (
        "The exit status is 3 if a limit is missed. It is also missed if an image has no "
        "prediction, if under two classes were measured, if it covers unknown groups or an "
        "untested bias, or if the errors among images with no bias label would break it when put "
        "in one group. The classes' gaps must meet --max-bias-gap without opposite ones "
        "cancelling."
    )
    group = parser.add_argument_group("limits", description)
    for gate, metric in GATES.items():
        summary = f"the {'lowest' if gate.startswith('min') else 'highest'} allowed `{metric}`"
        flag = f"--{gate.replace('_', '-')}"
        group.add_argument(flag, type=_parse_fraction, metavar="SHARE", help=summary)
    summary = f"a limit is missed if it covers a smaller group; default {DEFAULT_MIN_GROUP_SIZE}"
    group.add_argument("--min-group-size", type=_parse_count, metavar="N", help=summary)


def _add_json_argument(parser: ArgumentParser, summary: str = "print one object") -> None:
    parser.add_argument("--json", dest="as_json", action="store_true", help=summary)


def _parse_input_options(text: str) -> dict[str, Any]:
    parser = ArgumentParser("--second-options", argument_default=SUPPRESS)
    _add_input_arguments(parser)
    return vars(parser.parse_args(shlex.split(text)))


def _parse_named_numbers(text: str) -> tuple[str, tuple[float, ...]]:
    name, _, numbers = text.rpartition("=")
    with suppress(ValueError):
        if name:
            return name, tuple(map(float, numbers.split(",") if numbers else ()))
    raise ArgumentTypeError(f"{text!r} is not a name, `=` and numbers")


def _parse_setting(text: str) -> tuple[str, float]:
    name, numbers = _parse_named_numbers(text)
    if len(numbers) != 1:
        raise ArgumentTypeError(f"{text!r} needs one number; write decimals with a point")
    return name.replace("-", "_"), numbers[0]


def _parse_fraction(text: str) -> float:
    with suppress(ValueError):
        if 0 <= float(text) <= 1:
            return float(text)
    raise ArgumentTypeError(f"{text!r} is not a fraction from 0 to 1, such as 0.7")


def _parse_count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise ArgumentTypeError(f"{text!r} is not an integer of at least 1")
    return int(text)


def _parse_port(text: str) -> int:
    if not text.isdigit() or not 0 < int(text) < 2**16:
        raise ArgumentTypeError(f"{text!r} is not a port from 1 to 65535")
    return int(text)
