"""Write docs/reference.md from the parser, the docstrings and the methods' settings.

python -m scripts.write_reference
"""

import argparse
import ast
import importlib
import inspect
import textwrap
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import trainer
from trainer.audits.reliance import Reliance
from trainer.cli.arguments import build_parser
from trainer.methods import registry, settings
from trainer.methods.about import Knob
from trainer.metrics.gates import GATES
from trainer.metrics.measures import Metrics
from trainer.models.mitigation import Mitigation
from trainer.models.recommendation import Recommendation
from trainer.shortcuts.config import SearchConfig
from trainer.shortcuts.findings import SearchSummary, Shortcut
from trainer.utils import limits
from trainer.utils.options import list_options

REFERENCE_PATH = Path(__file__).resolve().parents[1] / "docs" / "reference.md"
INTRODUCTION = """# Reference

`python -m scripts.write_reference` generates this page from the code. It lists the
[commands](#commands), the [Python API](#python-api) with its [result types](#result-types), the
[data layouts](#data-layouts) and [size limits](#size-limits), the [methods](#methods) with their
[settings](#settings), and the [search's thresholds](#search-thresholds)."""
BIAS_LABEL_USES = {
    "never": "none",
    "selection": "val, to select",
    "validation": "val, to fit",
    "training": "train and val",
}
SETTING_COLUMNS = ("Setting", "Fast", "Full", "Paper", "Range", "Meaning")
LIST_TITLES = ("Args", "Attributes", "Columns", "Fields", "Files", "Kinds", "Metadata", "Studies")
RESULT_TYPES = (Metrics, SearchSummary, Shortcut, Reliance, Recommendation)
# Modules of `trainer`, whose docstrings describe their input after the summary line.
LAYOUT_MODULES = {
    "Tables": (
        "data.layouts.table_files",
        "data.tables.records",
        "data.tables.path_matching",
        "data.tables.bounding_boxes",
        "data.tables.derived_columns",
    ),
    "Lists and annotation files": (
        "data.tables.text_lists",
        "data.layouts.split_lists",
        "data.tables.id_joins",
        "data.tables.annotation_json",
    ),
    "Directories": (
        "data.layouts.class_directories",
        "data.sources.masks",
        "data.layouts.directory_levels",
        "data.layouts.file_names",
    ),
    "Public data sets": (
        "data.layouts.celeba",
        "data.layouts.utkface",
        "data.layouts.urbancars",
        "data.layouts.align_conflict",
        "data.layouts.waterbirds",
    ),
    "Predictions": ("audits.prediction_columns", "audits.prediction_arrays"),
    "ONNX classifiers": ("audits.onnx_model", "audits.onnx_outputs", "audits.onnx_metadata"),
}


def render_reference() -> str:
    sections = (
        render_commands(),
        render_api(),
        render_result_types(),
        render_layouts(),
        render_size_limits(),
        render_methods(),
        render_search_thresholds(),
    )
    return "\n\n".join([INTRODUCTION, *(block for blocks in sections for block in blocks)]) + "\n"


def render_table(columns: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [columns, ["---"] * len(columns), *rows]
    return "\n".join(
        "| " + " | ".join(cell.replace("|", r"\|") for cell in line) + " |" for line in lines
    )


def render_commands() -> Iterator[str]:
    """Yield a section per command. An option that several share is described once."""
    (subparsers,) = (
        action
        for action in build_parser()._actions
        if isinstance(action, argparse._SubParsersAction)
    )
    yield "## Commands"
    first_commands: dict[tuple[str, str], str] = {}
    for name, parser in subparsers.choices.items():
        positionals = [action for action in parser._actions if not action.option_strings]
        usage = " ".join([parser.prog, *map(format_argument, positionals)])
        yield f"### evenhand {name}"
        yield f"`{usage}`: {parser.description}."
        rows, shared_flags = [], defaultdict(list)
        for action in parser._actions:
            if isinstance(action, argparse._HelpAction):
                continue
            row = (f"`{format_argument(action)}`", describe_argument(action))
            first_command = first_commands.setdefault(row, name) if action.option_strings else name
            if first_command == name:
                rows.append(row)
            else:
                shared_flags[first_command].append(f"`{action.option_strings[0]}`")
        if rows:
            yield render_table(("Argument", "Meaning"), rows)
        yield from (group.description for group in parser._action_groups if group.description)
        for command, flags in shared_flags.items():
            yield f"As in [`{command}`](#evenhand-{command}): {', '.join(flags)}."


def format_argument(action: argparse.Action) -> str:
    """Return the flags and the value of `action`, as in a usage line."""
    value = "|".join(map(str, action.choices or ())) or str(action.metavar or action.dest.upper())
    templates: dict[Any, str] = {0: "", "?": "[{}]", "+": "{}..."}
    value = templates.get(action.nargs, "{}").format(value)
    return f"{', '.join(action.option_strings)} {value}".strip()


def describe_argument(action: argparse.Action) -> str:
    if action.dest in GATES and not action.help:
        return "a [limit](check-model.md#limits-for-ci)"
    return (action.help or "").replace("%%", "%") + (" (required)" if is_required(action) else "")


def is_required(action: argparse.Action) -> bool:
    return bool(action.option_strings) and action.required


def render_api() -> Iterator[str]:
    from trainer import api

    yield "## Python API"
    yield (inspect.getdoc(api) or "").partition("\n\n")[2]
    for name in trainer.__all__:
        member = getattr(trainer, name)
        yield f"### trainer.{name}"
        if inspect.isfunction(member) or name in ("DataIssue", "DebiasedClassifier"):
            yield f"```python\n{format_signature(name, member)}\n```"
        yield from render_docstring(inspect.getdoc(member) or "")
        if member is trainer.TrainConfig:
            yield render_table(
                ("Field", "Flag", "Meaning"),
                (
                    (f"`{option.name}`", f"`{option.flag}`", option.help)
                    for option in list_options(member)
                ),
            )


def format_signature(name: str, function: Any) -> str:
    """Return the signature of `function` without annotations, wrapped at 100 columns."""
    parameters = [
        parameter.replace(
            annotation=parameter.empty,
            # The repr of a progress object has its memory address.
            default=... if parameter.name == "progress" else parameter.default,
        )
        for parameter in inspect.signature(function).parameters.values()
    ]
    signature = f"{name}{inspect.Signature(parameters)}".replace("=Ellipsis", "=...")
    return textwrap.fill(signature, 100, subsequent_indent="    ", break_on_hyphens=False)


def render_docstring(docstring: str) -> Iterator[str]:
    """Yield the paragraphs of a Google-style `docstring` as Markdown."""
    for paragraph in docstring.split("\n\n"):
        title, _, body = paragraph.partition("\n")
        body = textwrap.dedent(body)
        if title.removesuffix(":") in LIST_TITLES:
            items = (line.partition(": ") for line in body.replace("\n    ", " ").splitlines())
            yield title
            yield "\n".join(
                f"- `{names.replace(', ', '`, `')}`: {text}" for names, _, text in items
            )
        elif title == "Example:":
            yield f"```pycon\n{body}\n```"
        else:
            yield f"{title} {body}" if title == "Returns:" else paragraph


def read_attribute_docstrings(owner: Any) -> dict[str, str]:
    """Return the docstrings of the attributes of a class or module, which only its source has."""
    statements = ast.parse(inspect.getsource(owner)).body
    if inspect.isclass(owner):
        (class_node,) = statements
        assert isinstance(class_node, ast.ClassDef)
        statements = class_node.body
    docstrings = {}
    for pair in pairwise(statements):
        match pair:
            case (
                ast.AnnAssign(target=ast.Name(id=name)) | ast.Assign(targets=[ast.Name(id=name)]),
                ast.Expr(value=ast.Constant(value=str(docstring))),
            ):
                docstrings[name] = " ".join(docstring.split())
    return docstrings


def render_result_types() -> Iterator[str]:
    yield "## Result types"
    for result_type in RESULT_TYPES:
        docstrings = read_attribute_docstrings(result_type)
        yield f"### {result_type.__name__}"
        if result_type.__doc__:
            yield result_type.__doc__
        yield render_table(
            ("Field", "Meaning"),
            ((f"`{name}`", text) for name, text in docstrings.items()),
        )
        names = [name for name in inspect.get_annotations(result_type) if name not in docstrings]
        yield f"It also has {', '.join(f'`{name}`' for name in names)}."
    yield "### Mitigation"
    yield "`load_search` returns one, and the result of `find_shortcuts` has the same methods."
    for name in ("make_sampler", "make_loss", "make_transform"):
        yield f"`{name}`: {' '.join((inspect.getdoc(getattr(Mitigation, name)) or '').split())}"


def render_layouts() -> Iterator[str]:
    yield "## Data layouts"
    yield "[Input formats](own-data.md) has the usual layouts, and the rules that all share."
    for title, module_names in LAYOUT_MODULES.items():
        modules = (importlib.import_module(f"trainer.{name}") for name in module_names)
        yield f"### {title}"
        yield "\n".join(
            f"- {' '.join(paragraph.split())}"
            for module in modules
            for paragraph in (inspect.getdoc(module) or "").split("\n\n")[1:]
        )


def render_size_limits() -> Iterator[str]:
    yield "## Size limits"
    yield render_table(
        ("Quantity", "Maximum"),
        (
            (docstring, f"{getattr(limits, name):,}")
            for name, docstring in read_attribute_docstrings(limits).items()
        ),
    )


def render_methods() -> Iterator[str]:
    methods = {
        name: about
        for name, about in registry.list_methods().items()
        if registry.get_external_digest(name) is None
    }
    yield "## Methods"
    yield render_table(
        ("Name", "Summary", "Bias labels", "Values that `--tune` tries, beside weight decays"),
        (
            (
                f"`{name}`",
                about.summary + " It takes one bias only." * about.one_bias_only,
                BIAS_LABEL_USES[about.bias_labels],
                "; ".join(
                    f"`{setting}`: {', '.join(f'{value:g}' for value in values)}"
                    for setting, values in about.search.items()
                ),
            )
            for name, about in methods.items()
        ),
    )
    yield "## Settings"
    yield (
        "`--set NAME=NUMBER` changes a setting for every method that has it. The columns give the "
        "defaults in fast mode, in full mode and in the paper preset. Every method has these:"
    )
    yield render_settings(settings.SHARED_KNOBS)
    yield "`--preset best` adds these:"
    yield render_table(
        ("Setting", "Default", "Range", "Meaning"),
        (
            (f"`{name}`", f"{knob.default:g}", format_range(knob), knob.help)
            for name, knob in settings.FINE_TUNING_KNOBS.items()
        ),
    )
    for name, about in methods.items():
        variants = [format_values(variant) or "the defaults" for variant in about.variants]
        if about.knobs or about.defaults or len(variants) > 1:
            yield f"### Settings of {name}"
        if about.knobs:
            yield render_settings(about.knobs)
        if about.defaults:
            yield f"In fast mode, it defaults to {format_values(about.defaults)}."
        if len(variants) > 1:
            yield f"Fast mode trains these variants and keeps one: {'; '.join(variants)}."


def render_settings(knobs: Mapping[str, Knob]) -> str:
    rows = []
    for name, knob in knobs.items():
        defaults = (
            "" if knob.full_only else f"{knob.default:g}",
            "" if knob.fast_only else f"{knob.get_default('full'):g}",
            "" if knob.fast_only else f"{knob.get_default('paper'):g}",
        )
        rows.append((f"`{name}`", *defaults, format_range(knob), knob.help))
    return render_table(SETTING_COLUMNS, rows)


def format_range(knob: Knob) -> str:
    return f"{knob.low:g} to {knob.high:g}"


def format_values(values: Mapping[str, float]) -> str:
    return ", ".join(f"`{name}={value:g}`" for name, value in values.items())


def render_search_thresholds() -> Iterator[str]:
    yield "## Search thresholds"
    yield "These decide each [candidate's status](shortcuts.md#the-search). A card stores them."
    docstrings = read_attribute_docstrings(SearchConfig)
    yield render_table(
        ("Threshold", "Value", "Note"),
        (
            (
                f"`{name}`",
                f"{value:g}" if isinstance(value, float) else str(value),
                docstrings.get(name, ""),
            )
            for name, value in SearchConfig()
        ),
    )


if __name__ == "__main__":
    REFERENCE_PATH.write_text(render_reference(), encoding="utf-8")
