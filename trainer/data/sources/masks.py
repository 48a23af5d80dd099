"""Distinguishing segmentation masks from the images that they annotate.

Masks are excluded, such as `masks/` beside `images/`, or `7_mask.png` beside `7.png`. `mask/`
beside `no_mask/` is a class.
"""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from trainer.data.imaging import image_io
from trainer.data.sources.name_parsing import GENERIC_WORDS, split_words
from trainer.utils.errors import ImageError

_MASK_WORDS = frozenset(
    {"mask", "masks", "seg", "segs", "segmentation", "segmentations", "gt", "groundtruth"}
    | {"truth", "label", "labels", "annotation", "annotations", "trimap", "trimaps", "superpixels"}
)
_STOP_WORDS = _MASK_WORDS | GENERIC_WORDS | {"ground"}


def is_mask_name(name: str) -> bool:
    """Return whether `name` contains a word such as `mask` or `segmentation`."""
    return not _MASK_WORDS.isdisjoint(split_words(name))


def find_masks(root: Path, paths: Sequence[Sequence[str]]) -> set[int]:
    """Return the indices of the masks in `paths`, which are split into parts relative to `root`.

    A mask word alone is insufficient, since `mask` and `no_mask` can be classes. A mask is in a
    directory such as `masks` with a sibling such as `images`, or its path equals an image's apart
    from the mask word. Ambiguous cases are decided by the number of gray levels.
    """
    stems = [(*parts[:-1], parts[-1].rpartition(".")[0]) for parts in paths]
    mention_counts = [sum(map(is_mask_name, stem)) for stem in stems]
    if not any(mention_counts):
        return set()
    directories = {stem[:depth] for stem in stems for depth in range(1, len(stem))}
    image_parents = {d[:-1] for d in directories if GENERIC_WORDS.issuperset(split_words(d[-1]))}
    mask_directories = {d for d in directories if d[:-1] in image_parents and _is_bare_mask(d[-1])}
    min_counts: dict[tuple, int] = {}
    for key, count in zip(map(_strip_stop_words, stems), mention_counts, strict=True):
        min_counts[key] = min(count, min_counts.get(key, count))

    masks = set()
    ambiguous = defaultdict(list)
    mirrored = _find_mirrored_files(stems, {d for d in directories if is_mask_name(d[-1])})
    for index, (stem, count) in enumerate(zip(stems, mention_counts, strict=True)):
        if any(stem[:depth] in mask_directories for depth in range(1, len(stem))):
            masks.add(index)
        elif count > min_counts[_strip_stop_words(stem)] or _is_numbered_mask(stem, min_counts):
            if is_mask_name(stem[-1]) or any(map(_is_bare_mask, stem)):
                masks.add(index)
            else:  # `face` and `face_mask` may be two classes with the same file names.
                ambiguous[stem[:-1]].append(index)
        elif index in mirrored:
            ambiguous[stem[:-1]].append(index)
    for indices in ambiguous.values():
        if _has_few_gray_levels(root.joinpath(*paths[indices[0]])):
            masks.update(indices)
    return masks


def _find_mirrored_files(
    stems: Sequence[tuple[str, ...]], directories: set[tuple[str, ...]]
) -> set[int]:
    """Return the indices of the `stems` in `directories` that also exist in a sibling directory."""
    parents = {directory[:-1] for directory in directories}
    candidate_keys = {}
    sibling_keys = set()
    for index, stem in enumerate(stems):
        for depth in range(len(stem) - 1):
            if stem[:depth] in parents:
                key = stem[:depth], _strip_stop_words(stem[depth + 1 :])
                if stem[: depth + 1] in directories:
                    candidate_keys[index] = key
                else:
                    sibling_keys.add(key)
    return {index for index, key in candidate_keys.items() if key in sibling_keys}


def _is_bare_mask(name: str) -> bool:
    """Return whether `name` is like `masks`, with no other distinctive word as in `face_mask`."""
    return is_mask_name(name) and _STOP_WORDS.issuperset(split_words(name))


def _strip_stop_words(stem: Sequence[str]) -> tuple:
    """Return a key of the path `stem` that is equal for an image and its mask."""
    parts = (tuple(word for word in split_words(name) if word not in _STOP_WORDS) for name in stem)
    return tuple(filter(None, parts))


def _is_numbered_mask(stem: Sequence[str], image_keys: dict[tuple, int]) -> bool:
    """Return whether `stem` is like `7_mask_1`, with the key of `7` in `image_keys`."""
    *words, number = split_words(stem[-1]) or [""]
    is_numbered = len(words) > 1 and words[-1] in _MASK_WORDS and number.isdigit()
    return is_numbered and _strip_stop_words((*stem[:-1], " ".join(words))) in image_keys


def _has_few_gray_levels(path: Path) -> bool:
    try:
        image = image_io.load_image(image_io.read_image_file(path), 512).convert("L")
    except ImageError:
        return False
    # Resizing and JPEG blur a mask's edges, so 8 levels need only cover 90% of the pixels.
    return sum(sorted(image.histogram())[-8:]) > 0.9 * image.width * image.height
