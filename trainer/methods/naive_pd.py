"""Naive Proxy Debiasing (Zhang et al. 2022): the head receives each sample's bias values as fixed
proxy vectors, so that it need not extract them from the image."""

from torch import Tensor
from torch.nn.functional import cross_entropy

from trainer.methods.about import About, Knob
from trainer.methods.base import Method
from trainer.methods.classifier import Classifier, Proxies
from trainer.methods.intercept import refit_intercept
from trainer.methods.samples import Batch, Samples

ABOUT = About(
    title="Naive PD",
    summary="Offers the model fixed stand-ins for the biases, and neutral ones in use.",
    bias_labels="training",
    knobs={
        "proxy_size": Knob(64, 1, 4096, "Numbers in each bias's proxy."),
        "rebalance": Knob(1, 0, 1, "1 refits the intercept on balanced groups.", paper=0),
    },
    variants=({"hidden_units": 32}, {"hidden_units": 0}),
    search={"hidden_units": (32, 0)},
)


class NaivePD(Method):
    def build_network(self) -> Classifier:
        proxies = Proxies(self.data.bias_values, self.settings["proxy_size"])
        return self.create_network(proxies=proxies)

    @property
    def proxies(self) -> Proxies:
        assert self.network.proxies is not None
        return self.network.proxies

    def loss(self, batch: Batch) -> Tensor:
        return self.compute_proxy_loss(self.network.encoder(batch.inputs), batch)

    def compute_proxy_loss(self, representation: Tensor, batch: Batch) -> Tensor:
        """Return the cross-entropy of the head on `representation` and the proxies of `batch`."""
        head = self.network.head
        shifts = self.proxies.compute_shifts(batch.bias_labels, head.proxy_weight, learn=False)
        logits = head.compute_logits(representation @ head.weight + shifts)
        return cross_entropy(logits, batch.labels)

    def finish(self, validation: Samples) -> None:
        if self.settings.get("rebalance"):
            refit_intercept(self.network, self.data, validation)
