"""The best preset: fine-tune a fast-mode model, and keep the result if it validates better."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import batched
from pathlib import Path
from typing import cast

import numpy as np
import torch
from torch import Tensor

from trainer.encoders.base import Encoder
from trainer.encoders.extraction import extract_embeddings, load_training_crops, read_unchanged
from trainer.encoders.networks import PixelEncoder, TunableBackbone, export_graph
from trainer.encoders.torch_device import choose_device
from trainer.methods import registry
from trainer.methods.base import Correction, Method
from trainer.methods.classifier import Classifier
from trainer.metrics import groups
from trainer.metrics.selection import CandidateResult, SelectionPolicy, get_selected, select_model
from trainer.models import ood_detection
from trainer.models.config import TrainConfig
from trainer.shortcuts import interventions
from trainer.shortcuts.findings import Findings
from trainer.shortcuts.value_transforms import DonorSource
from trainer.training import distributed, fine_tuning, head_refit, inputs, loop, plan
from trainer.training.base import Trainer
from trainer.training.cross_validation import has_small_groups
from trainer.training.embedding import decode_images
from trainer.training.export import ExportedModel, export_head
from trainer.training.fast import FastTrainer
from trainer.training.fine_tuning import FineTuning, ProjectedBackbone
from trainer.training.selection import SelectionResult, count_val_results
from trainer.utils.parallel import map_with_prefetch
from trainer.utils.progress import CurvePoint

# A larger pool of images per draw would mostly be decoded and never used.
_POOL_SIZE_PER_DRAW = 2
_MAX_PAIR_COUNT, _BATCH_SIZE = 400, 32


class FineTuner:
    """Fine-tunes the backbone under `frozen`, the head that `trainer` fitted for `method`."""

    def __init__(
        self,
        trainer: Trainer,
        config: TrainConfig,
        method: str,
        frozen: SelectionResult,
        findings: Findings | None,
    ) -> None:
        assert isinstance(trainer, FastTrainer)
        self.trainer, self.config, self.method = trainer, config, method
        self.frozen, self.findings = frozen, findings
        self.progress, self.preprocessing = trainer.progress, trainer.encoder.preprocessing
        # Both splits have only the bias labels that the method may use.
        train, val = trainer.samples["train"], trainer.samples["val"]
        self.val_rows = np.arange(len(val))
        if registry.get_about(method).bias_labels == "training":
            self.val_rows = np.flatnonzero((val.bias_labels != groups.UNKNOWN).all(dim=1))
            self.train, self.val = frozen.method.data, inputs.drop_unlabelled(val)
        elif frozen.findings:
            indices = inputs.get_mitigated_indices(frozen.findings, config)
            self.train = inputs.assign_inferred_labels(train, "train", frozen.findings, indices)
            self.val = inputs.assign_inferred_labels(val, "val", frozen.findings, indices)
        else:
            self.train, self.val = train.drop_bias_labels(), val.drop_bias_labels()

    def run(self, checkpoint: Path, directory: Path) -> tuple[SelectionResult, ExportedModel]:
        """Select the frozen or the fine-tuned model, and export it to the temporary `directory`."""
        selection, exported, skip_reason = self.frozen, None, self._get_skip_reason()
        if skip_reason:
            message = f"It was not fine-tuned: {skip_reason}."
        else:
            network = self._fine_tune(checkpoint)
            encoder = cast(ProjectedBackbone, network.encoder)
            embeddings = self._embed(encoder.backbone, "val", self.val_rows)
            with torch.no_grad():
                features = torch.from_numpy(self.trainer.projection(embeddings))
                val = replace(self.val, inputs=encoder.layer(features))
            logits = head_refit.refit_head(network.head, val)
            table, summary = self.compare_with_frozen(logits.argmax(dim=1))
            selection = replace(selection, candidates=selection.candidates | {"fine_tuning": table})
            message = f"Fine-tuning was tried and not kept: {summary}."
            if get_selected(table).name == "tuned":
                message = f"Its backbone was then fine-tuned: {summary}."
                exported = self._export(network, encoder, logits, directory)
        self.progress.log_info(f"{registry.get_title(self.method)}: {message}")
        exported = exported or self.trainer.export(selection.method.network.eval(), directory)
        return replace(selection, description=f"{selection.description} {message}"), exported

    def _get_skip_reason(self) -> str | None:
        if not len(self.val):
            return "no validation image could show a gain"
        if self.val.bias_values:
            is_aligned = groups.is_aligned(inputs.get_group_counts(self.train))
            if not inputs.get_group_counts(self.val)[~is_aligned].any():
                return "no validation image conflicts with a bias, so none could show a gain"
        return None

    def _fine_tune(self, checkpoint: Path) -> Classifier:
        """Return a copy of the frozen network that takes images, trained with its backbone."""
        trainer, seed, device = self.trainer, self.config.seed, choose_device()
        method_settings = self.config.get_settings(self.method)
        schedule = plan.get_fine_tuning_schedule(method_settings, len(self.train))
        settings = fine_tuning.get_loop_settings(method_settings, schedule)
        step_count = loop.count_steps(settings, len(self.train))
        with distributed.fork_rng(seed):
            weights, offsets = fine_tuning.compute_sampling_correction(self.frozen.method)
            pool_size = _POOL_SIZE_PER_DRAW * step_count * schedule["batch_size"]
            probabilities = (weights * pool_size / len(weights)).clamp(max=1)
            rows = (torch.rand(len(weights)) < probabilities).nonzero()[:, 0]
            encoder = PixelEncoder(trainer.encoder.card, self.preprocessing.size).move_to_device(
                device
            )
        encoder.uses_bf16 = distributed.should_train_in_bf16(method_settings, device)
        network = fine_tuning.attach_backbone(
            self.frozen.method.network, TunableBackbone(encoder), trainer.projection
        )
        pool = trainer.dataset.split("train").take(rows.numpy())
        pixels = torch.from_numpy(decode_images(pool, self.preprocessing, self.progress))
        data = replace(self.train.take(rows), inputs=pixels)
        correction = Correction((weights / probabilities)[rows], offsets[rows])
        method = FineTuning(data, settings, network, correction, self._make_counterfactual_pairs())

        def report_epoch(_: Method, epoch: int, loss: float) -> None:
            name, variant = registry.get_name(self.method), "fine-tuning"
            self.progress.record_curve_point(
                CurvePoint(method=name, variant=variant, epoch=epoch, loss=loss, worst_group=None)
            )

        self.progress.start_stage(
            f"Fine-tuning {registry.get_title(self.method)} on {device}", step_count
        )
        loop.fit(method, seed, self.progress, report_epoch, checkpoint)
        return network.eval()

    def _make_counterfactual_pairs(self) -> Tensor:
        """Return N×2×H×W×3 pixels: training images, and copies with one shortcut flipped."""
        findings, preprocessing, pairs = self.findings, self.preprocessing, []
        train = self.trainer.dataset.split("train")
        if findings and self.frozen.method.data.pairs:
            indices = inputs.get_counterfactual_indices(findings, self.config, self.method, train)
            for index in indices:
                shortcut, values = findings.search.shortcuts[index], findings.by_split["train"]
                transform = interventions.make_finding_intervention(
                    shortcut, DonorSource(train, values, preprocessing)
                )
                if transform and transform.applies_to is not None and shortcut.edited_pictures:
                    rows = np.flatnonzero(transform.applies_to)[: _MAX_PAIR_COUNT // len(indices)]
                    pairs += [(transform, row) for row in rows.tolist()]

        def load_pair(pair: tuple[interventions.Intervention, int]) -> list[np.ndarray]:
            transform, row = pair
            image = preprocessing.load(read_unchanged(train.paths[row], train.digests[row]))
            return list(map(preprocessing.crop_image, (image, transform.apply(image, row))))

        return torch.from_numpy(np.array(list(map_with_prefetch(load_pair, pairs))))

    def compare_with_frozen(self, predictions: Tensor) -> tuple[list[CandidateResult], str]:
        """Return a table that selects "frozen" or "tuned" by val `predictions`, and a summary."""
        frozen = self.val.predict(self.frozen.method.network)
        candidates = {"frozen": frozen.numpy(), "tuned": predictions.numpy()}
        # Small groups can favour either model by chance, so a gain must then be likely.
        is_small = has_small_groups(self.val)
        policy = SelectionPolicy(["frozen"] if is_small else [])
        table = select_model([count_val_results(candidates, self.train, self.val)], policy)
        before, after = (
            f"{row.worst_group_accuracy:.0%} and {row.average_group_accuracy:.0%}" for row in table
        )
        unit = "inferred group" if self.frozen.findings else "group"
        summary = (
            f"the worst and average {unit if self.val.bias_values else 'class'} of the validation "
            f"split went from {before} to {after}"
        )
        if is_small and get_selected(table).name == "frozen":
            summary += ", and so few of its images conflict with a bias that a gain must be large"
        return table, summary

    def _export(
        self, network: Classifier, encoder: ProjectedBackbone, val_logits: Tensor, directory: Path
    ) -> ExportedModel:
        """Convert the fine-tuned `network` to ONNX. `val_logits` are its out-of-fold outputs."""
        trainer, pixel_encoder = self.trainer, encoder.backbone.encoder
        rows = groups.interleave_groups(self.train.groups.numpy())
        rows = rows[: plan.OOD_IMAGE_COUNT]
        train = self._embed(encoder.backbone, "train", rows)
        self.progress.start_stage("Converting the fine-tuned backbone to ONNX", 1)
        pixel_encoder.uses_bf16 = False
        pixel_encoder.cpu().to(memory_format=torch.contiguous_format)
        path = directory / "encoder.onnx"
        path.write_bytes(export_graph(pixel_encoder))
        served = Encoder(trainer.encoder.card, self.preprocessing, path)
        images = next(self._load_batches("train", np.arange(len(self.train))[:_BATCH_SIZE]))
        head, weights = export_head(
            network, images, served.encode(images.numpy()), trainer.projection, encoder.layer
        )
        self.progress.advance()
        embeddings = {}
        for split in ("val", "test"):
            data = trainer.dataset.split(split)
            embeddings[split] = extract_embeddings(data.paths, data.digests, served, self.progress)
        blanks = served.encode(ood_detection.make_blank_images(self.preprocessing.size))
        detector = ood_detection.fit_detector(
            train, blanks, served.layout, self.train.labels.numpy()[rows]
        )
        out_of_fold = head.predict_probabilities(embeddings["val"])
        out_of_fold[self.val_rows] = val_logits.softmax(dim=1).numpy()
        return ExportedModel(
            head, weights, embeddings, detector, path, out_of_fold, is_fine_tuned=True
        )

    def _load_batches(self, split: str, rows: np.ndarray) -> Iterator[Tensor]:
        data = self.trainer.dataset.split(split).take(rows)
        crops = load_training_crops(data.paths, data.digests, self.preprocessing)
        return (torch.from_numpy(np.stack(batch)) for batch in batched(crops, _BATCH_SIZE))

    @torch.no_grad()
    def _embed(self, backbone: TunableBackbone, split: str, rows: np.ndarray) -> np.ndarray:
        self.progress.start_stage("Checking the fine-tuned backbone", len(rows))
        outputs = []
        for batch in self._load_batches(split, rows):
            outputs.append(backbone(batch))
            self.progress.advance(len(batch))
        return torch.cat(outputs).numpy()
