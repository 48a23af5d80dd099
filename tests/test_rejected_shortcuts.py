"""A shortcut that the user rejects is not mitigated by any model trained afterwards."""

import pytest
import torch
from helpers import run_fit_stages

import trainer
from trainer.models.config import TrainConfig
from trainer.runs import jobs, store, worker


@pytest.mark.parametrize("name", ["echoes", "echo-pd"])
@pytest.mark.parametrize("rejected", [1, 2])
def test_a_rejected_shortcut_keeps_its_skew_and_the_other_loses_it(name, rejected, demo_models):
    config = TrainConfig(data="demo", methods=[name], rejected=[rejected], settings={"epochs": 1})
    model_trainer, selection = run_fit_stages(config, name)
    method = selection.method
    weights = method.target_weights if name == "echoes" else method.data.weights
    train = model_trainer.samples["train"]
    # The demo's first shortcut is the background, and its second the colour. 31 of 602 conflict.
    conflicts = train.bias_labels == train.labels[:, None]
    fractions = (weights / weights.sum()) @ conflicts.to(torch.float32)
    assert fractions[rejected - 1] == pytest.approx(31 / 602, abs=0.01)
    assert fractions[2 - rejected] > 4 * 31 / 602


def test_a_rejection_starts_one_run_and_retrains_the_methods_that_use_the_search(
    demo_models, monkeypatch
):
    monkeypatch.setattr(jobs, "_launch_worker", store.Run.write_state)
    models = trainer.train("demo", biases=[], settings={"epochs": 1})
    first = store.find_run_of_model(models["vanilla"])
    runs = {first}
    try:
        runs |= {jobs.retrain(first, (1, 2)) for _ in range(2)}
        (second,) = runs - {first}
        worker.execute_run(second)
        retrained = {name: trainer.load_model(second.models / name) for name in models}
        assert {model.head.graph for model in retrained.values()} == {models["vanilla"].head.graph}
        # A stored run can contain an Echoes model that was copied from before the rejection.
        mixed = retrained | {"echoes": models["echoes"]}
        assert mixed["echoes"].scores.is_correct.mean() > mixed["vanilla"].scores.is_correct.mean()
        assert trainer.recommend(mixed).method == "vanilla"
    finally:
        for run in runs:
            jobs.delete(run)
