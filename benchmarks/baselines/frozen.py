"""timm's DINOv2-S at 224 px, then scikit-learn: `train TABLE`, or `predict IMAGE...`."""

import sys
from collections.abc import Sequence

import numpy as np
import timm
import torch

from benchmarks.baselines.image_dataset import ImageDataset


@torch.inference_mode()
def compute_outputs(paths: Sequence[str], classes: int = 0) -> np.ndarray:
    name = "vit_small_patch14_dinov2.lvd142m"
    model = timm.create_model(name, pretrained=True, img_size=224, num_classes=classes).eval()
    config = timm.data.resolve_model_data_config(model) | {"input_size": (3, 224, 224)}
    images = ImageDataset(paths, timm.data.create_transform(**config))
    return torch.cat([model(batch) for batch, _ in images.make_loader(32)]).numpy()


def train(file: str) -> float:
    """Plain, JTT and group-weighted regressions stand for Evenhand's three methods.

    The table has `path`, `label`, `group` and `split`. Returns the last one's worst test group.
    """
    import pandas as pd
    from sklearn.linear_model import LogisticRegression
    from sklearn.preprocessing import StandardScaler
    from sklearn.utils.class_weight import compute_sample_weight

    table = pd.read_csv(file)
    embeddings, labels = compute_outputs(table["path"].tolist()), table["label"].to_numpy()
    rows = (table["split"] == "train").to_numpy()
    embeddings = StandardScaler().fit(embeddings[rows]).transform(embeddings)

    def fit_and_score(strength: float, weights: np.ndarray | None) -> tuple[pd.Series, np.ndarray]:
        model = LogisticRegression(alpha=1 / strength, max_iter=1000)
        is_correct = (
            model.fit(embeddings[rows], labels[rows], weights).predict(embeddings) == labels
        )
        by_group = pd.Series(is_correct).groupby([table["split"], table["group"]]).mean()
        return by_group.groupby("split").min(), is_correct[rows]

    _, is_correct = fit_and_score(0.01, None)
    fit_and_score(0.01, np.where(is_correct, 1, 20))
    balance = compute_sample_weight("balanced", table["group"][rows])
    results = [fit_and_score(strength, balance)[0] for strength in (1e-4, 1e-3, 1e-2, 0.1)]
    return max(results, key=lambda worst: worst["val"])["test"]


if __name__ == "__main__":
    task, *arguments = sys.argv[1:]
    print(train(arguments[0]) if task == "train" else compute_outputs(arguments, 2).argmax(axis=1))
