"""What a task is, what its models are, and the definitions of the terms that describe them."""

from trainer.methods import registry
from trainer.metrics.groups import compute_aligned_fraction
from trainer.models.assessments import assess_models
from trainer.models.card import Card
from trainer.models.collection import ModelCollection
from trainer.models.gains import compute_gain_over_vanilla
from trainer.models.recommendation import recommend_model
from trainer.models.task_info import read_task_info
from trainer.reports import labels, model_tables
from trainer.utils.text import format_names

_WORST_GROUP_DEFINITION = (
    "the kind of image that a model gets right least often. A high overall score can hide it"
)
_PROXY_DEFINITION = (
    "a few extra numbers that a model is given in training, which say what the shortcut shows in "
    "each image. The model leans on them, and in use they are set to neutral. PD is short for "
    "proxy debiasing"
)
_MAX_CLASS_NAMES = 4


def describe_task(collection: ModelCollection) -> str:
    """Return a sentence on what the models predict."""
    if info := read_task_info(collection.directory):
        return f"These models tell {info.question}."
    names = format_names(collection.card.target.names, _MAX_CLASS_NAMES)
    return f"These models sort images into the classes {names}."


def describe_skew(collection: ModelCollection) -> str:
    """Describe the training data's skew and vanilla's worst group. "" without bias attributes."""
    first, info = model_tables.get_test_groups(collection), read_task_info(collection.directory)
    counts = first.train_counts
    if not (first.biases and counts.any()):
        return ""
    fraction = compute_aligned_fraction(counts)
    names = format_names(bias.name for bias in first.biases)
    skew = info.skew if info else f"the class goes with {names} {fraction:.0%} of the time"
    vanilla = assess_models(collection).get(registry.BASELINE)
    if vanilla is None:
        return f"In the training images, {skew}."
    worst = vanilla.remove_threshold().metrics.worst_pooled_group
    if worst is None or vanilla.metrics.untested:
        return f"In the training images, {skew}. Too few test images go against that to measure it."
    return (
        f"In the training images, {skew}. Vanilla, the ordinary model, gets {worst.accuracy:.0%} "
        f"right on its worst group: {worst.name}."
    )


def describe_gain(collection: ModelCollection) -> str:
    """Compare the recommended model with vanilla. "" if it is not debiased, or without vanilla."""
    recommendation = recommend_model(collection)
    if not recommendation or registry.BASELINE not in collection.models:
        return ""
    method, card = recommendation.method, collection.models[recommendation.method].card
    if card.trained_as == registry.BASELINE:
        return ""
    metrics = assess_models(collection)[method].remove_threshold().metrics
    gain, worst = compute_gain_over_vanilla(collection, method), metrics.worst_pooled_group
    cost = model_tables.measure_cost(collection, method)
    if not (gain and worst and cost) or metrics.untested:
        return model_tables.describe_estimate(collection)
    return (
        f"{collection.titles[method]} gets {worst.accuracy:.0%} right on its worst group: "
        f"{gain.verdict}. Where the shortcut gives the right answer, it gets {cost.accuracy:.0%} "
        f"and Vanilla {cost.baseline_accuracy:.0%}."
    )


def explain_recommendation(collection: ModelCollection) -> str:
    """Return why the recommended model need not have the best test score. "" for one model."""
    recommendation = recommend_model(collection)
    if recommendation is None or len(collection.models) < 2:
        return ""
    return model_tables.describe_higher_test_score(collection) or (
        f"{collection.titles[recommendation.method]} is recommended from its results on "
        "validation images, which are set aside for choosing."
    )


def describe_role(card: Card) -> str:
    """Return a short caption on how the model of `card` used bias labels and fine-tuning."""
    if card.method == registry.BASELINE:
        role = "Ordinary training"
    elif card.trained_as != card.method:
        role = "Fell back on ordinary training"
    elif card.bias_labels in ("training", "validation"):
        role = "Told what the shortcut is"
    elif card.bias_labels == "selection" and card.biases:
        role = "Told it only to pick settings"
    else:
        role = "Not told the shortcut"
    if card.preset == "best":
        role += "; fine-tuned" if card.is_fine_tuned else "; the fast model was kept"
    return role


def build_glossary(collection: ModelCollection) -> dict[str, str]:
    """Return the definitions of the terms in the pages and the report of `collection`."""
    methods, first = registry.list_methods(), model_tables.get_test_groups(collection)
    glossary = {
        title: methods[name].summary[:1].lower() + methods[name].summary[1:].rstrip(".")
        for name, title in collection.titles.items()
        if name in methods
    }
    if any(model.card.has_proxies for model in collection.models.values()):
        glossary["Proxy, or stand-in"] = _PROXY_DEFINITION
    glossary[labels.get_headline(first.metrics).title] = (
        _WORST_GROUP_DEFINITION if first.biases else "the class that a model gets right least often"
    )
    if first.biases:
        glossary["Bias"] = (
            "something that goes with the class in training but should not decide it. A model "
            "that goes by it takes a shortcut. A bias label says what it is in one image"
        )
    return glossary | get_meanings(collection)


def get_meanings(collection: ModelCollection) -> dict[str, str]:
    """Return the definitions of class and bias names from the task's `task.json`, if it has one."""
    info = read_task_info(collection.directory)
    return info.meanings if info else {}
