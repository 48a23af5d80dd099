"""Grouping images whose paths imply a common source: augmented copies, or the same patient."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence

import numpy as np

from trainer.data.dataset import Dataset
from trainer.data.imaging.image_io import EXTENSIONS
from trainer.data.sources.name_parsing import GENERIC_WORDS, split_words

_TRANSFORM = (
    r"aug(?:ment(?:ed|ation)?)?|[hv]?flip(?:ped)?(?:[_-]?(?:lr|tb|[hv]))?|mirror(?:ed)?|copy"
    r"|rot(?:ated?|ation)?|crop(?:ped)?|resized?|scaled|zoom(?:ed)?|shift(?:ed)?|blur(?:red)?"
    r"|nois[ey]|bright(?:ness)?|jitter|thumb(?:nail)?|orig(?:inal)?"
)
# The prefixes and suffixes that tools add to the file name of a copy.
_COPY_AFFIXES = (
    re.compile(r"_(?:jpe?g|png|bmp|webp|tiff?)\.rf\.[\da-z]+$|\.rf\.[\da-z]+$"),  # Roboflow
    re.compile(r"^.*?_original_(?=.*_[\da-f-]{36}$)|\.\w{3,4}_[\da-f-]{36}$"),  # Augmentor
    re.compile(rf"(?:[ ._-]+(?:(?:{_TRANSFORM})(?:[ _(-]{{0,2}}\d{{1,3}}\)?)?|\d+x\d+))+$"),
    re.compile(rf"^(?:(?:{_TRANSFORM})(?:_?\d{{1,3}}(?=[ _-]+.*\d))?[ _-]+|copy of )+"),
)
_PERSON_ID = re.compile(r"(?<![a-z])(?:patient|subject|sub|person|participant)[ _-]?\d+")
# These ids are unique only within their parent directory, such as a patient's.
_LOCAL_ID = re.compile(r"(?<![a-z])(?:lesion|study|case|slide|video)[ _-]?\d+|(?<![^/])p\d+(?=/)")


def find_pairs_by_name(dataset: Dataset) -> np.ndarray:
    """Return index pairs of shape (n, 2) whose paths name the same subject or original photo."""
    paths = [str(path).casefold().replace(os.sep, "/") for path in dataset.paths]
    prefix_length = os.path.commonprefix(paths).rfind("/") + 1  # noqa: RUF071 (cut at a "/")
    paths = [path[prefix_length:] for path in paths]
    splits = dataset.splits.tolist()
    subjects = [_find_subject_id(path) for path in paths]
    counts = Counter(zip(subjects, splits, strict=True))
    if all(count == 1 for (subject, _), count in counts.items() if subject):
        subjects = []  # `case_1`, `case_2` and so on only number the files.
    originals = _compute_original_keys(paths, dataset.labels, splits)
    return np.concatenate([find_pairs_by_key(subjects), find_pairs_by_key(originals)])


def find_pairs_by_key(keys: Sequence[Hashable]) -> np.ndarray:
    """Pair each index with the first that has the same key. None and "" in `keys` are ignored."""
    first_indices: dict[Hashable, int] = {}
    pairs = []
    for index, key in enumerate(keys):
        if key not in (None, "") and first_indices.setdefault(key, index) != index:
            pairs.append((first_indices[key], index))
    return np.array(pairs, np.int64).reshape(-1, 2)


def find_connected_components(node_count: int, pairs: np.ndarray) -> np.ndarray:
    """Return the component number of each of `node_count` nodes, with `pairs` as the edges."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    graph = coo_array((np.ones(len(pairs)), tuple(pairs.T)), shape=(node_count, node_count))
    return connected_components(graph, directed=False)[1]


def _find_subject_id(path: str) -> str | None:
    if match := _PERSON_ID.search(path):
        return match[0]
    match = _LOCAL_ID.search(path)
    return path[: match.end()] if match else None


def _compute_original_keys(paths: list[str], labels: np.ndarray, splits: list[str]) -> list:
    """Return a key per path that an original shares with its renamed copies, or None."""
    keys = []
    copied_keys = set()
    splits_by_original = defaultdict(set)
    for path, label, split in zip(paths, labels.tolist(), splits, strict=True):
        name = path.rpartition("/")[2]
        stem, dot, extension = name.rpartition(".")
        original = stem = stem if dot + extension in EXTENSIONS else name
        for affix in _COPY_AFFIXES:
            original = affix.sub("", original)
        keys.append((label, original))
        if original == stem:
            splits_by_original[label, original].add(split)
        elif not GENERIC_WORDS.issuperset(split_words(original)):
            copied_keys.add((label, original))
    # If the file numbering restarts in each split, a name identifies a photo only within its split.
    is_per_split = any(len(key_splits) > 1 for key_splits in splits_by_original.values())
    return [
        (*key, split if is_per_split else "") if key in copied_keys else None
        for key, split in zip(keys, splits, strict=True)
    ]
