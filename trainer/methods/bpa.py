"""BPA (Seo et al. 2022): clusters of a reference model's features serve as groups."""

import torch
from sklearn.cluster import KMeans
from torch import Tensor
from torch.nn.functional import normalize

from trainer.methods.about import About, Knob
from trainer.methods.base import TwoStage, average_by_index, compute_sample_losses
from trainer.methods.samples import Batch

ABOUT = About(
    title="BPA",
    summary="Clusters each class, and weights up the clusters that are small or hard.",
    defaults={"weight_decay": 0.1},
    knobs={
        "first_epochs": Knob(1, 1, 10_000, "Epochs of the model that is clustered."),
        "clusters": Knob(8, 1, 256, "Clusters per class."),
        "cluster_step": Knob(0.05, 0, 1, "How fast a cluster's weight follows its loss."),
    },
    search={"clusters": (8, 32)},
    cost=1.2,
)


class BPA(TwoStage):
    clusters: Tensor
    cluster_losses: Tensor

    def setup(self) -> None:
        super().setup()
        cluster_count = self.data.classes * self.settings["clusters"]
        self.register_buffer("clusters", torch.zeros_like(self.data.labels))
        self.register_buffer("cluster_losses", torch.ones(cluster_count))

    def start(self) -> None:
        embeddings = normalize(self.data.compute_outputs(self.reference.encoder))
        clusters_per_class = self.settings["clusters"]
        for label in range(self.data.classes):
            in_class = self.data.labels == label
            seed = int(torch.randint(2**31, ()))
            kmeans = KMeans(min(clusters_per_class, int(in_class.sum())), random_state=seed)
            assignments = torch.as_tensor(kmeans.fit_predict(embeddings[in_class].cpu().numpy()))
            self.clusters[in_class] = label * clusters_per_class + assignments.to(self.clusters)

    def loss(self, batch: Batch) -> Tensor:
        losses = compute_sample_losses(self.network(batch.inputs), batch.labels)
        clusters = self.clusters[batch.indices]
        present = clusters.unique()
        batch_means = average_by_index(clusters, losses.detach())[present]
        step = self.settings["cluster_step"]
        self.cluster_losses[present] = self.cluster_losses[present].lerp(batch_means, step)
        weights = self.cluster_losses[clusters] / torch.bincount(self.clusters)[clusters]
        return weights @ losses / weights.sum()
