"""A large plan's first layer runs before its guards, and nobody can tell."""

import copy
from unittest import mock

import pytest
import torch
from outcomes import assert_same_outcome, our_operators, outcome_of
from torch import nn

from hotlayers import accelerate
from hotlayers._accelerate.lowering import carriers


def block(inputs):
    return nn.Conv2d(inputs, 4, 1, bias=False), nn.BatchNorm2d(4), nn.SiLU(), nn.Tanh()


@pytest.fixture
def models():
    """The accelerated model and the plain one, after a first call in inference."""
    plain = nn.Sequential(*block(3), *(each for _ in range(6) for each in block(4))).double().eval()
    model = accelerate(copy.deepcopy(plain))
    with torch.no_grad():
        model(images())
        yield model, plain


def images(channels=3):
    return torch.randn(2, channels, 4, 4, dtype=torch.float64)


def test_it_runs_first_and_once(models):
    model, plain = models
    assert len(our_operators(lambda: model(images()))) == 7
    x = images()
    assert_same_outcome(outcome_of(model, x), outcome_of(plain, x))
    model[-3].register_forward_hook(lambda *args: None)
    assert [len(our_operators(lambda: model(x))) for _ in range(2)] == [1, 0]


def test_the_steps_after_it_run_in_one_format_on_every_call():
    model = accelerate(
        nn.Sequential(*block(3), *(nn.Conv2d(4, 4, 1) for _ in range(9))).double().eval()
    )
    with torch.no_grad(), mock.patch.object(carriers, "_result", wraps=carriers._result) as carried:
        for x in (images(), *[images()[:1]] * 2):
            model(x)
    assert carried.call_count == 3 * 10


def test_a_new_hook_may_change_the_input(models):
    x = images(5)
    for each in models:
        each[-1].register_forward_hook(lambda *args: None)
        each[0].register_forward_pre_hook(lambda module, args: args[0][:, :3])
    assert_same_outcome(*(outcome_of(each, x) for each in models))


def test_a_new_first_layer_may_take_other_inputs(models):
    x, first = images(5), nn.Conv2d(5, 4, 1).double()
    for each in models:
        each[0] = first
    assert_same_outcome(*(outcome_of(each, x) for each in models))


def test_a_norm_in_training_waits_for_the_guards(models):
    x = images()
    for each in models:
        each[1].train()
        each[-3].register_forward_hook(lambda *args: None)
    assert_same_outcome(*(outcome_of(each, x) for each in models))


def test_a_patched_activation_waits_for_the_guards(models, monkeypatch):
    calls = []
    monkeypatch.setattr(nn.functional, "silu", lambda x, *_, **__: calls.append(x) or x)
    models[0](images())
    assert len(calls) == 7


def test_a_patched_forward_waits_for_the_guards(models, monkeypatch):
    model, _ = models
    calls, forward = [], model[0].forward
    monkeypatch.setattr(model[0], "forward", lambda x: calls.append(x) or forward(x))
    model(images())
    assert len(calls) == 1
