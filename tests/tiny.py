"""Builds methods on tensors that are small enough for hand-computed expected value_counts."""

from functools import partial

import torch

from trainer.methods import registry, settings
from trainer.methods.classifier import Classifier
from trainer.methods.samples import Samples


def make_samples(labels, biases=None, inputs=None):
    labels = torch.as_tensor(labels)
    biases = labels.new_empty(len(labels), 0) if biases is None else torch.as_tensor(biases)
    inputs = torch.zeros(len(labels), 1) if inputs is None else torch.as_tensor(inputs).float()
    value_counts = tuple(int(column.max()) + 1 for column in biases.T)
    return Samples(inputs, labels, biases, int(labels.max()) + 1, value_counts)


def make_method(name, data, regime="fast", **overrides):
    torch.manual_seed(0)
    create_network = partial(Classifier, torch.nn.Identity(), data.inputs.shape[1], data.classes)
    resolved = settings.resolve_settings(name, regime, overrides)
    return registry.get_method_class(name)(data, resolved, create_network)


def get_full_batch(data):
    return data.get_batch(torch.arange(len(data)))


@torch.no_grad()
def set_logit(network, *weights):
    """Set the head so that class 1's logit is `inputs @ weights`, and class 0's is 0."""
    network.head.weight.zero_()
    network.head.weight[:, 1] = torch.tensor(weights)
