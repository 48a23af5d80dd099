import pytest
import torch

from trainer.methods.optimisers import Adam


def run_steps(optimiser, parameters, step_count):
    for _ in range(step_count):
        optimiser.zero_grad()
        ((parameters[0] - 3).square().sum() + parameters[1].sin().sum()).backward()
        optimiser.step()


def make_groups():
    parameters = [torch.linspace(-1, 2, size).requires_grad_() for size in (5, 3, 2)]
    groups = [
        {"params": parameters[:1], "lr": 0.1, "weight_decay": 0.5},
        {"params": parameters[1:]},  # The last one gets no gradient.
    ]
    return parameters, groups


@pytest.mark.parametrize("is_resumed", [False, True])
def test_adam_takes_the_steps_of_torch(is_resumed):
    expected, groups = make_groups()
    run_steps(torch.optim.Adam(groups), expected, 20)

    actual, groups = make_groups()
    optimiser = Adam(groups)
    run_steps(optimiser, actual, 10)
    if is_resumed:
        state, optimiser = optimiser.state_dict(), Adam(groups)
        optimiser.load_state_dict(state)
    run_steps(optimiser, actual, 10)
    torch.testing.assert_close(actual, expected)
