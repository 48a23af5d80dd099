"""Keeping val and test images out of the metrics if an earlier split has the same photo."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from trainer.data.dataset import SPLITS, Dataset
from trainer.data.duplicates import near_duplicates, split_groups
from trainer.data.source import SkippedFile
from trainer.utils.data_issues import DataIssue
from trainer.utils.errors import EvenhandError
from trainer.utils.progress import Progress

# If file names relate more of the held-out images, they may only restart in each split.
_MAX_FRACTION_BY_NAME = 0.5


def exclude_leaks(dataset: Dataset, duplicate_pairs: np.ndarray, name_pairs: np.ndarray) -> Dataset:
    """Remove the val and test images that the index pairs connect to an earlier split."""
    duplicates = _describe_leaks(dataset, duplicate_pairs, "looks like a copy of")
    name_leaks = _describe_leaks(dataset, name_pairs, "is named like a relative of")
    name_leaks = {row: leak for row, leak in name_leaks.items() if row not in duplicates}
    if len(name_leaks) > _MAX_FRACTION_BY_NAME * np.count_nonzero(dataset.splits != "train"):
        message = (
            f"The file names of {len(name_leaks):,} val and test images suggest the same subject "
            "or photo as in an earlier split. That is too many to leave out, so the metrics may be "
            "too high. Split the data by subject."
        )
        issue = DataIssue(kind="leak", message=message, count=len(name_leaks))
        dataset = replace(dataset, near_duplicates=sorted(name_leaks.values())).with_issues(issue)
        name_leaks = {}
    leaks = duplicates | name_leaks
    if not leaks:
        return dataset
    cause = "near-duplicates or relatives" if name_leaks else "near-duplicates"
    return _remove_leaks(dataset, leaks, cause, "`inspect` lists them.")


def exclude_cropped_duplicates(
    dataset: Dataset, embeddings: Mapping[str, np.ndarray], progress: Progress
) -> Dataset:
    """Remove the leaks that only embeddings reveal, and report them to `progress`.

    `embeddings` has a row per image for each split that is not empty. They only choose the images
    to compare, so any backbone's will do.
    """
    if not dataset.may_have_duplicates or len(embeddings) < 2:
        return dataset
    order = np.concatenate([np.flatnonzero(dataset.splits == split) for split in SPLITS])
    table = np.concatenate([embeddings[split] for split in SPLITS if split in embeddings])
    pairs = order[near_duplicates.find_cropped_pairs(dataset.take(order), table)]
    leaks = _describe_leaks(dataset, pairs, "looks like a copy of")
    if not leaks:
        return dataset
    remaining = _remove_leaks(dataset, leaks, "cropped or rotated copies", "")
    examples = tuple(": ".join(leak) for leak in sorted(leaks.values()))
    progress.report_issue(remaining.issues[-1].model_copy(update={"examples": examples}))
    index = dataset.training_index
    pixel_hashes = np.union1d(index.pixel_hashes, dataset.pixel_hashes[list(leaks)])
    index = replace(index, pixel_hashes=pixel_hashes).with_rows(remaining)
    return replace(remaining, training_index=index)


def _describe_leaks(dataset: Dataset, pairs: np.ndarray, relation: str) -> dict[int, SkippedFile]:
    """Return, by index, the rows that `pairs` connect to a row of an earlier split."""
    if not len(pairs):
        return {}
    identical = split_groups.find_pairs_by_key(dataset.pixel_hashes.tolist())
    components = split_groups.find_connected_components(len(dataset), np.vstack([pairs, identical]))
    ranks = np.select([dataset.splits == split for split in SPLITS], range(len(SPLITS)))
    order = np.lexsort((ranks, components))
    earliest = order[np.searchsorted(components[order], components)]
    leaks = {}
    for row in np.flatnonzero(ranks > ranks[earliest]).tolist():
        original = f"{dataset.origins[earliest[row]]} in {dataset.splits[earliest[row]]}"
        reason = f"It is in {dataset.splits[row]}, and {relation} {original}."
        leaks[row] = SkippedFile(dataset.origins[row], reason)
    return leaks


def _remove_leaks(
    dataset: Dataset, leaks: dict[int, SkippedFile], cause: str, suffix: str
) -> Dataset:
    """Remove `leaks`, and add an issue whose message names `cause` and ends with `suffix`."""
    remaining = dataset.take(np.delete(np.arange(len(dataset)), list(leaks)))
    test_count = np.count_nonzero(dataset.splits == "test")
    if test_count and "test" not in remaining.splits:
        example = next(leak for row, leak in leaks.items() if dataset.splits[row] == "test")
        raise EvenhandError(
            f"All {test_count:,} test images are {cause} of training or validation images, so no "
            f"metric would be valid. {': '.join(example)} Add distinct test images, or remove the "
            "splits so that Evenhand makes them."
        )
    held_out_count = np.count_nonzero(dataset.splits != "train")
    message = (
        f"{len(leaks):,} of {held_out_count:,} val and test images are {cause} of images in an "
        f"earlier split, and are left out of the metrics. {suffix}"
    )
    issue = DataIssue(kind="leak", message=message.strip(), count=len(leaks))
    all_leaks = sorted([*dataset.near_duplicates, *leaks.values()])
    return replace(remaining, near_duplicates=all_leaks).with_issues(issue)
