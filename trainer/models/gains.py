"""What training gained over vanilla, and separately what a threshold changes."""

from dataclasses import replace

from trainer.methods import registry
from trainer.metrics.comparison import Gain, compute_gain
from trainer.models.assessments import assess_models, list_vanilla_duplicates
from trainer.models.collection import ModelCollection


def compute_gain_over_vanilla(collection: ModelCollection, name: str) -> Gain | None:
    """Compare the model `name` with vanilla on the test split, both without their thresholds.

    Returns None if there is no vanilla, if the model is vanilla, or with too few test images.
    """
    assessments = assess_models(collection)
    if registry.BASELINE not in assessments or name == registry.BASELINE:
        return None
    if name in list_vanilla_duplicates(collection):
        return None
    pair = assessments[registry.BASELINE], assessments[name]
    gain = compute_gain(pair[0].remove_threshold(), pair[1].remove_threshold())
    has_threshold = any(assessment.scores.threshold for assessment in pair)
    return replace(gain, excludes_thresholds=has_threshold) if gain else None


def compute_threshold_effect(collection: ModelCollection, name: str) -> Gain | None:
    """Compare the model `name` with itself without its threshold. None if it has no threshold."""
    assessment = assess_models(collection)[name]
    if assessment.scores.threshold is None:
        return None
    return compute_gain(assessment.remove_threshold(), assessment)
