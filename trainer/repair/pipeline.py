"""The stages of a repair: search, teach, fit and assess."""

from collections.abc import Iterable, Iterator
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image

from trainer.audits.external_model import ExternalPredictor
from trainer.audits.held_out import HeldOutSet
from trainer.audits.onnx_model import OnnxPredictor
from trainer.audits.predictor import Predictions
from trainer.audits.reliance import add_model_specific_findings
from trainer.audits.torch_model import ModulePredictor
from trainer.data.dataset import Dataset
from trainer.encoders.preprocessing import pad_to_square
from trainer.methods import registry
from trainer.metrics.groups import MIN_RELIABLE_GROUP_SIZE
from trainer.models.config import TrainConfig
from trainer.models.search_result import SearchResult
from trainer.repair import assessment, fine_tuning, last_layer_fit
from trainer.repair.assessment import RepairAssessment
from trainer.repair.layers import LastLayer
from trainer.repair.module_layer import ModuleLayer
from trainer.repair.onnx_layer import OnnxLayer
from trainer.repair.result import RepairResult
from trainer.repair.training_set import Teacher, TrainingSet, build_training_set
from trainer.repair.views import ViewSource, list_biases
from trainer.training.pipeline import Pipeline
from trainer.training.selection import train_and_select
from trainer.utils.errors import EvenhandError
from trainer.utils.option_names import format_option
from trainer.utils.progress import Progress

_LABELLED_METHOD = "active-pd"
_UNVERIFIED = (
    "The data has no val or test split, so the model may have been trained on the measured images."
)
_CROSS_VALIDATED = (
    "Too few held-out images conflict with the shortcut, so {count} training images count too, by "
    "cross-validation. The network has seen them, so both accuracies on them can be too high."
)
_ONLY_LAST_LAYER = "Fine-tuning showed no gain, so only the last layer was changed."


class _Repair(NamedTuple):
    predictor: ExternalPredictor
    assessment: RepairAssessment
    cautions: list[str]


@torch.enable_grad()
def repair_predictor(
    predictor: ExternalPredictor,
    config: TrainConfig,
    held_out: HeldOutSet,
    fine_tune: bool,
    progress: Progress,
) -> tuple[RepairResult, ExternalPredictor]:
    """Return the result without its model, and the repaired predictor or else `predictor`."""
    stages = Pipeline(progress)
    dataset = stages.load_dataset(config)
    # An unsuitable model is refused before the search, which takes minutes.
    class_count = len(predictor.get_classes(dataset.target).values)
    if class_count > len(np.unique(dataset.split("train").labels)):
        raise EvenhandError(
            f"A repair needs training images of all {class_count} classes of the model."
        )
    if not held_out.get_mask(dataset).mask.any():
        causes = " ".join(issue.message for issue in held_out.issues)
        raise EvenhandError(f"No image is held out to measure a repair on. {causes}".strip())
    layer = _open_last_layer(predictor, class_count, dataset)

    search = stages.find_shortcuts(config)
    dataset, issues = search.dataset, [*search.data_issues, *held_out.issues]
    measured = held_out.get_mask(dataset)
    # All of unsplit data counts as held out, but the repair is fitted on a part of it.
    measured = measured._replace(mask=measured.mask & (dataset.splits != "train"))

    @cache
    def predict_all() -> Predictions:
        progress.start_stage("Predicting", len(dataset))
        return predictor.predict(dataset, np.arange(len(dataset)), progress)

    extended, _ = add_model_specific_findings(search, predictor, predict_all, measured, progress)
    summary = extended.findings.search
    shortcuts = summary.get_checked_mitigated(config.rejected, config.accepted)
    cautions = [
        f"Finding {item.number}, “{item.name}”, is unclear and was not removed. {item.doubt} If it "
        f"is a shortcut, accept it ({format_option('accepted')})."
        for item in summary.shortcuts
        if item not in shortcuts and item.number not in config.rejected
    ]
    biases = list_biases(extended, shortcuts, predictor.crops_faces)
    source, names = ViewSource(extended, predictor, biases), [b.attribute.name for b in biases]
    if not biases:
        reason = f"There is no shortcut to remove. {summary.verdict}"
        return RepairResult(None, None, names, reason, None, cautions, issues), predictor

    data = build_training_set(source, _train_teacher(stages, config, search, predictor.crops_faces))
    rows = np.flatnonzero(measured.mask)
    repair = _select_repair(source, layer, data, rows, fine_tune, config.seed, progress)
    cautions += repair.cautions
    if not held_out.is_verified:
        cautions.append(_UNVERIFIED)
    reason = repair.assessment.rejection_reason
    result = RepairResult(None, None, names, reason, repair.assessment, cautions, issues, source)
    return result, predictor if reason else repair.predictor


def _select_repair(
    source: ViewSource,
    layer: LastLayer,
    data: TrainingSet,
    held_out_rows: np.ndarray,
    fine_tune: bool,
    seed: int,
    progress: Progress,
) -> _Repair:
    """Return the fine-tuned model if `fine_tune` shows a gain, and else the refit of `layer`."""
    features = last_layer_fit.compute_features(layer, source, data, progress)
    weights = last_layer_fit.fit_last_layer(features, data, layer.weights)
    repaired = layer.replace_weights(weights)
    if fine_tune:
        assert isinstance(layer, ModuleLayer) and isinstance(repaired, ModulePredictor)
        fine_tuning.fine_tune_module(repaired, layer.name, source, data, seed, progress)
    outcomes = assessment.predict_held_out(source, repaired, held_out_rows, progress)
    result = assessment.assess_repair(source, outcomes)
    if not result.rejection_reason:
        return _Repair(repaired, result, [])

    if fine_tune:
        repaired = layer.replace_weights(weights)
        (after,) = assessment.predict_views(source, [repaired], outcomes.views, progress)
        outcomes = outcomes._replace(after=after)
        result = assessment.assess_repair(source, outcomes)
    real, cautions = result.real_conflicting, []
    if result.rejection_reason and (not real or real.image_count < MIN_RELIABLE_GROUP_SIZE):
        extra = last_layer_fit.cross_validate_conflicts(features, data, source, layer.weights)
        pooled = assessment.assess_repair(source, outcomes.replace_copies(extra))
        if not pooled.rejection_reason:
            result = pooled
            cautions.append(_CROSS_VALIDATED.format(count=len(extra.views)))
    if fine_tune and not result.rejection_reason:
        cautions.append(_ONLY_LAST_LAYER)
    return _Repair(repaired, result, cautions)


def _open_last_layer(predictor: ExternalPredictor, class_count: int, dataset: Dataset) -> LastLayer:
    if isinstance(predictor, OnnxPredictor):
        return OnnxLayer(predictor, class_count)
    assert isinstance(predictor, ModulePredictor)
    sample = predictor.preprocess_image(predictor.load_image(dataset, 0))
    return ModuleLayer(predictor, sample, class_count)


def _train_teacher(
    stages: Pipeline, config: TrainConfig, search: SearchResult, takes_face_crops: bool
) -> Teacher:
    """Fit Echo PD's head to the features of `search`, or Active PD's if biases are labelled."""
    method = _LABELLED_METHOD if search.dataset.biases else registry.DEFAULT_LABEL_FREE
    known = range(1, len(search.findings.search.shortcuts) + 1)
    update = {
        name: tuple(n for n in getattr(config, name) if n in known)
        for name in ("accepted", "rejected")
    }
    config = config.model_copy(update={"methods": (method,), **update})
    trainer = stages.create_trainer(config, stages.resolve_configs(config)[method])
    network = train_and_select(trainer, config, method, search.findings).method.network.eval()
    images, preprocessing = search.data.images, search.preprocessing
    assert images is not None
    crop = (
        partial(pad_to_square, size=preprocessing.size) if takes_face_crops else images.crop_image
    )

    @torch.no_grad()
    def predict(features: np.ndarray) -> np.ndarray:
        return network(torch.from_numpy(features)).softmax(dim=1).numpy()

    def predict_images(inputs: Iterable[Image.Image], count: int) -> np.ndarray:
        stages.progress.start_stage("Labelling mixtures of two images", count)
        return predict(images.embed(_track(map(crop, inputs), stages.progress)))

    return Teacher(predict(search.data.train_embeddings), predict_images)


def _track[Item](items: Iterable[Item], progress: Progress) -> Iterator[Item]:
    for item in items:
        yield item
        progress.advance()
