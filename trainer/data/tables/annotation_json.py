"""Converting the JSON of COCO, labelling tools and nested mappings to a record per image.

In the JSON of COCO, Label Studio, VIA, Create ML or LabelMe, each image has the labels of its
annotations. A JSON mapping from image to class, from class to images, or from split to records is
read as a table.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from trainer.data.imaging.image_io import is_image_name
from trainer.data.source import normalize_column_name
from trainer.data.sources.name_parsing import assign_splits

type Record = dict[str, Any]

_LABEL_KEYS = {"label", "class", "classname", "classtitle", "category", "tagname", "choices"}
# A labelling tool keeps these beside the accepted annotations.
_UNACCEPTED_KEYS = {"prediction", "predictions", "drafts"}


def convert_document(document: object) -> list[Record]:
    """Return the records of `document`, the only value in a JSON file."""
    if isinstance(document, list):
        return [record for item in document if (record := convert_item(item))]
    if not isinstance(document, dict):
        return []
    if all(isinstance(document.get(key), list) for key in ("images", "annotations")):
        return _convert_coco(document)
    containers = {key: item for key, item in document.items() if isinstance(item, dict | list)}
    if 2 * sum(map(is_image_name, document)) > len(document):
        return [_convert_entry(path, value) for path, value in document.items()]
    if not containers:
        is_mapping = len(document) > 2 and not any(map(is_image_name, map(str, document.values())))
        return [_convert_entry(*entry) for entry in document.items()] if is_mapping else [document]
    if any(isinstance(value, str) and is_image_name(value) for value in document.values()):
        return [convert_item(document)]
    splits = assign_splits(containers)
    if len(set(splits.values())) > 1:
        return [r | {"split": key} for key in splits for r in convert_document(containers[key])]
    if len(containers) == len(document) > 1:
        if all(isinstance(v, list) and {*map(type, v)} <= {str} for v in containers.values()):
            return _convert_string_lists(document)
        if all(isinstance(v, dict) and _has_scalars(v) for v in containers.values()) and (
            len({tuple(value) for value in containers.values()}) < len(containers)
        ):
            return [{"key": key} | convert_item(value) for key, value in containers.items()]
    return convert_document(max(containers.values(), key=len))


def convert_item(item: object) -> Record:
    """Return `item`, an element of a JSON array or a line of JSON Lines, as a record."""
    if isinstance(item, str):
        return {"path": item}
    if isinstance(item, list):
        names = ("path", "label", *(f"column_{index}" for index in range(3, len(item) + 1)))
        return dict(zip(names, item, strict=False))
    if not isinstance(item, dict):
        return {}
    labels = defaultdict(set)
    for key, value in item.items():
        if isinstance(value, list) and key not in _UNACCEPTED_KEYS:
            for column, label in _iter_nested_labels(value, "label"):
                labels[column].add(label)
    columns = {"label" if len(labels) == 1 else name: sorted(labels[name]) for name in labels}
    if isinstance(item.get("data"), dict) and "annotations" in item:
        return item["data"] | columns  # Label Studio's other fields are bookkeeping.
    return item | {name: v for name, v in columns.items() if isinstance(item.get(name, []), list)}


def _has_scalars(record: Record) -> bool:
    return not all(isinstance(value, dict | list) for value in record.values())


def _convert_entry(path: str, value: object) -> Record:
    """Return the record of `path`, which a mapping gives a label or a record as its `value`."""
    return {"path": path} | convert_item(value if isinstance(value, dict) else {"label": value})


def _convert_string_lists(document: dict[str, list[str]]) -> list[Record]:
    """Convert parallel columns, or else a mapping from each class to its images."""
    lists_images = [any(map(is_image_name, items[:1])) for items in document.values()]
    if len(set(lists_images)) > 1 and len(set(map(len, document.values()))) == 1:
        return [
            dict(zip(document, row, strict=True)) for row in zip(*document.values(), strict=True)
        ]
    return [{"path": path, "label": key} for key, paths in document.items() for path in paths]


def _convert_coco(document: Record) -> list[Record]:
    """Give each of the `images` of `document` the categories of its `annotations`."""
    categories, annotations, images = (
        [item for item in document.get(key) or () if isinstance(item, dict)]
        for key in ("categories", "annotations", "images")
    )
    names = {str(item.get("id")): item.get("name") or item.get("id") for item in categories}
    labels = defaultdict(set)
    for annotation in annotations:
        if (category := annotation.get("category_id")) is not None:
            labels[str(annotation.get("image_id"))].add(str(names.get(str(category), category)))
    return [
        {key: value for key, value in image.items() if key != "id"}
        | ({"label": sorted(labels[str(image.get("id"))])} if labels else {})
        for image in images
    ]


def _iter_nested_labels(value: object, column: str) -> Iterator[tuple[str, str]]:
    """Yield (column, label) for the annotations at any depth of `value`."""
    if isinstance(value, list):
        for item in value:
            yield from _iter_nested_labels(item, column)
    elif isinstance(value, dict) and not value.get("was_cancelled"):
        column = str(value.get("from_name", column))
        for key, item in value.items():
            name = normalize_column_name(key)
            if name in _LABEL_KEYS or name.endswith("labels"):
                items = item if isinstance(item, list) else [item]
                yield from ((column, str(tag)) for tag in items if isinstance(tag, str | int))
            if key not in _UNACCEPTED_KEYS:
                yield from _iter_nested_labels(item, column)
