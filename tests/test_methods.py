import math

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import QUICK, read_csv, write_csv
from hypothesis import given
from hypothesis import strategies as st
from tiny import get_full_batch, make_method, make_samples

import trainer
from trainer.methods import registry
from trainer.methods.classifier import Classifier, Proxies
from trainer.methods.intercept import refit_intercept
from trainer.methods.optimisers import minimise
from trainer.training.inputs import impute_bias_labels


def test_the_index_is_current():
    """`python -m trainer.methods.registry` rebuilds it."""
    assert registry.INDEX.read_bytes() == registry.build_index()


def test_minimise_solves_least_squares():
    slope, intercept = torch.zeros(1, requires_grad=True), torch.zeros((), requires_grad=True)
    x, y = torch.tensor([0.0, 1, 2]), torch.tensor([1.0, 2, 6])
    minimise([slope, intercept], lambda: (slope * x + intercept - y).square().sum())
    assert [slope.item(), intercept.item()] == pytest.approx([2.5, 0.5], abs=1e-3)


def test_echoes_weights_match_hand_computed_values():
    echoes = make_method("echoes", make_samples([0, 0, 0, 0, 1, 1]), weight_cap=0)
    assert echoes.target_weights.tolist() == [1] * 6
    # Class 0 errs on 1 of 4. Class 1 errs on half, which is not under t_error.
    echoes.update_weights(torch.tensor([1, 0, 0, 0, 0, 1]))
    assert echoes.biased_weights.tolist() == [0.5, 1, 1, 1, 1, 1]
    echoes.update_weights(torch.tensor([1, 0, 0, 0, 1, 1]))
    echoes.update_weights(torch.tensor([0, 1, 0, 0, 1, 1]))
    assert echoes.biased_weights.tolist() == [0.25, 0.5, 1, 1, 1, 1]
    # The inverses are 4, 2, 1, 1 and 1, 1. Each class then totals 3, for a mean of 1.
    assert echoes.target_weights.tolist() == pytest.approx([1.5, 0.75, 0.375, 0.375, 1.5, 1.5])


def test_the_paper_preset_has_no_cap_and_scales_weights_to_a_maximum_of_1():
    data = make_samples([0] * 3 + [1] * 3)
    echoes = make_method("echoes", data, "paper")
    batch = get_full_batch(data)
    # At first only the biased model learns, and every logit is 0.
    assert sum(echoes.compute_losses(batch)).item() == pytest.approx(math.log(2))
    for _ in range(10):
        echoes.update_weights(torch.tensor([1, 0, 0, 1, 1, 1]))
    target = [1, 1 / 1024, 1 / 1024, *[1026 / 3 / 1024] * 3]
    assert echoes.target_weights.tolist() == pytest.approx(target)
    weight = (1 / 1024 + 5) / 6 + 1000 * sum(target) / 6
    assert sum(echoes.compute_losses(batch)).item() == pytest.approx(weight * math.log(2))


def test_the_weight_cap_depends_on_the_flagged_fraction():
    echoes = make_method("echoes", make_samples([0] * 5 + [1] * 5), weight_cap=2)
    for _ in range(8):
        echoes.update_weights(torch.tensor([1, 0, 0, 0, 0, 0, 1, 1, 1, 1]))
    # s is 0.2, so the ratio stops at 2 × 0.8³ / 0.2 and not at 256.
    assert float(echoes.target_weights[0] / echoes.target_weights[1]) == pytest.approx(5.12)


@given(st.integers(0, 1000), st.integers(2, 30))
def test_echoes_gives_every_class_the_same_total_weight(seed, classes):
    random = np.random.default_rng(seed)
    labels = torch.tensor([*range(classes), *random.integers(0, classes, 200)])
    echoes = make_method("echoes", make_samples(labels), weight_cap=0, alpha=0.01)
    predictions = torch.where(torch.tensor(random.random(len(labels))) < 0.2, -1, labels)
    for _ in range(40):
        echoes.update_weights(predictions)
    totals = torch.bincount(labels, echoes.target_weights)
    assert totals.tolist() == pytest.approx([len(labels) / classes] * classes, rel=1e-3)


def test_the_proxy_effect_matches_hand_computed_values():
    data = make_samples([0, 1, 0], [[0], [1], [1]], inputs=[[5], [-3], [2]])
    method = make_method("active-pd", data, proxy_size=1)
    with torch.no_grad():
        method.network.head.weight[:] = torch.tensor([[7.0, -7.0]])
        method.network.head.proxy_weight[:] = torch.tensor([[-1.0, 1.0]])
        method.anchor[:] = 0.25
    # The inputs cancel, which leaves 2 × (proxy − anchor) for proxies 0, 1 and 1.
    effect = method.compute_proxy_effect(data.inputs, get_full_batch(data))
    assert effect.diff()[:, 0].tolist() == pytest.approx([-0.5, 1.5, 1.5], abs=1e-5)


@pytest.mark.parametrize(("name", "proxies_move"), [("naive-pd", False), ("active-pd", True)])
def test_only_active_pd_trains_its_proxies(name, proxies_move):
    data = make_samples([0, 1, 0, 1, 0], [[0], [1], [0], [1], [1]])
    method = make_method(name, data, proxy_size=3)
    for _ in range(5):
        method.update(get_full_batch(data))
    assert (method.proxies.get_tables()[0].tolist() != [[0, 0, 0], [1, 1, 1]]) == proxies_move


@given(st.lists(st.integers(2, 6), min_size=1, max_size=3))
def test_proxies_average_to_0_5_for_any_parameters(values):
    proxies = Proxies(values, 8)
    with torch.no_grad():
        for table in proxies.free:
            table += 3 + torch.arange(table.numel()).reshape(table.shape).sin()
    for table in proxies.get_tables():
        assert table.mean(dim=0).tolist() == pytest.approx([0.5] * 8, abs=1e-5)


@given(st.lists(st.integers(2, 6), min_size=1, max_size=3), st.integers(0, 1000))
def test_compute_shifts_matches_the_per_sample_definition(values, seed):
    torch.manual_seed(seed)
    proxies = Proxies(values, 5)
    with torch.no_grad():
        for table in proxies.free:
            table.normal_()
    weight = torch.randn(proxies.width, 3)
    labels = torch.stack([torch.randint(count, (9,)) for count in values], dim=1)
    actual = proxies.compute_shifts(labels, weight, learn=True)
    expected = (proxies(labels) - 0.5) @ weight
    assert torch.allclose(actual, expected, atol=1e-4)
    gradients = (torch.autograd.grad(x.square().sum(), proxies.free) for x in (actual, expected))
    assert all(torch.allclose(a, b, atol=1e-2) for a, b in zip(*gradients, strict=True))


def test_rebalancing_removes_the_class_prior():
    data = make_samples([0] * 180 + [1] * 20, [[0], [1]] * 100)
    network = Classifier(torch.nn.Identity(), 1, 2)
    with torch.no_grad():
        network.head.intercept[:] = torch.tensor([0.9, 0.1]).log()
    refit_intercept(network, data, data)
    assert network(data.inputs).softmax(dim=1)[0].tolist() == pytest.approx([0.5, 0.5], abs=1e-3)


def test_missing_bias_labels_are_imputed_from_features_not_from_the_class():
    random = np.random.default_rng(0)
    labels = random.integers(0, 2, 1000)
    bias = np.where(random.random(1000) < 0.9, labels, 1 - labels)
    inputs = 8 * np.column_stack([labels, bias]) + random.normal(size=(1000, 2))
    partial_labels = np.where(np.arange(1000) < 200, bias, -1)[:, None]
    imputed = impute_bias_labels(make_samples(labels, partial_labels, inputs)).bias_labels[:, 0]
    assert (imputed.numpy() == bias)[bias != labels].mean() > 0.95


def test_on_the_demo_vanilla_fails_and_the_other_methods_clearly_beat_it(demo_models):
    worst = {name: model.card.metrics.worst_group_accuracy for name, model in demo_models.items()}
    assert worst["vanilla"] < 0.55
    assert min(worst["echoes"], worst["active-pd"], worst["echo-pd"]) > worst["vanilla"] + 0.25
    assert min(demo_models["active-pd"].card.metrics.counter_p.values()) > 0.1


# One method per architecture that is exported: proxies, a trainable layer, and a refitted head.
@pytest.mark.parametrize("method", ["active-pd", "rnf", "dfr"])
def test_an_exported_model_learns_three_classes_with_a_three_valued_bias(
    method, three_class_table, tmp_path
):
    options = {"target": "label", "biases": ["backdrop"], "methods": [method], "out": tmp_path}
    model = trainer.train(three_class_table, **options, **QUICK)[method]
    assert len(model.card.metrics.groups) == 9
    assert model.card.metrics.accuracy > 0.6


@pytest.fixture(scope="module")
def three_class_table(shapes, converted_backbone):
    _, *rows = read_csv(shapes)
    for row in rows[::2]:  # DFR learns from the validation split alone.
        row[-1] = row[-1].replace("train", "val")
    table = [
        (path, f"{colour} {background}" if colour == "blue" else colour, "xyz"[index % 3], split)
        for index, (path, _, background, colour, split) in enumerate(rows)
    ]
    header = ("path", "label", "backdrop", "split")
    return write_csv(shapes.with_name("three.tsv"), [header, *table])


LABEL_FREE = [
    name for name, about in registry.list_methods().items() if about.bias_labels == "never"
]


def test_label_free_methods_are_the_same_without_bias_labels(shapes, converted_backbone, tmp_path):
    # A column that is merely unused would be searched, so the second table lacks it.
    table = pd.read_csv(shapes).assign(path=lambda rows: [shapes.parent / p for p in rows.path])
    options = {"target": "shape", "methods": LABEL_FREE, "size": 56}
    options["settings"] = {"epochs": 2, "steps_per_epoch": 4}
    with_labels = trainer.train(table, biases=["background"], out=tmp_path / "with", **options)
    without = trainer.train(table.drop(columns="background"), out=tmp_path / "without", **options)
    for name in LABEL_FREE:
        assert with_labels[name].head.graph == without[name].head.graph, name


def test_test_labels_do_not_affect_the_model(shapes, shape_models, tmp_path):
    header, *rows = read_csv(shapes)
    other = {"disc": "square", "square": "disc"}
    rows = [(shapes.parent / r[0], other[r[1]] if r[-1] == "test" else r[1], *r[2:]) for r in rows]
    flipped = write_csv(tmp_path / "flipped.csv", [header, *rows])
    options = {"target": "shape", "biases": ["background", "colour"], "out": tmp_path / "out"}
    for name, model in trainer.train(flipped, **options, **QUICK).items():
        assert model.head.graph == shape_models[name].head.graph
        assert model.card.metrics.accuracy == 1 - shape_models[name].card.metrics.accuracy


def test_vanilla_is_regularised_as_well_as_active_pd():
    """With no shortcut and 20% label noise, a weak penalty overfits the noise."""
    random = np.random.default_rng(0)
    labels, biases = random.integers(0, 2, (2, 3000))
    inputs = random.normal(size=(3000, 150))
    inputs[:, :20] += labels[:, None]
    noisy_labels = labels[:400] ^ (random.random(400) < 0.2)

    def measure_accuracy(method, **settings):
        model = trainer.DebiasedClassifier(method, settings={"steps_per_epoch": 25} | settings)
        return model.fit(inputs[:400], noisy_labels, biases[:400]).score(inputs[400:], labels[400:])

    accuracy = measure_accuracy("vanilla")
    assert accuracy >= measure_accuracy("active-pd")
    assert accuracy > measure_accuracy("vanilla", weight_decay=0.001) + 0.03
