"""A norm counts by what it computes. One that differs at all runs its own code."""

import copy
import functools
import pickle
import sys
from collections import OrderedDict

import pytest
import torch
from accelerate_oracle import outcomes
from hypothesis import given
from hypothesis import strategies as st
from norm_models import (
    LAYER_NORMS,
    OTHERS,
    RMS_NORMS,
    WIDTH,
    Written,
    channels_first,
    mean,
    pair,
    t5,
    unit,
    written,
)
from outcomes import assert_same_outcome, odd_tensor, our_operators, outcome_of
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import hotlayers
from hotlayers import accelerate
from hotlayers._accelerate import devices, rules

NORMS = RMS_NORMS | LAYER_NORMS
TYPES = [torch.float32, torch.float64, torch.bfloat16, torch.float16]


def rows(device="cpu", dtype=torch.float32):
    """As many on each axis, so that a wrong axis would still broadcast."""
    return (torch.randn(WIDTH, WIDTH, WIDTH, device=device) + 1).to(dtype).requires_grad_()


def is_taken(model, plain, *args):
    """Whether our kernels ran. Either way, the two models must agree."""
    results = []
    operators = our_operators(lambda: results.append(outcome_of(model, *args)))
    assert_same_outcome(results[0], outcome_of(plain, *args), is_exact=not operators)
    return bool(operators)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("form", NORMS)
def test_a_norm_is_taken(form, dtype, device):
    model, plain = pair(written(NORMS[form]).to(dtype), device)
    assert is_taken(model, plain, rows(device, dtype))
    with torch.inference_mode():
        assert is_taken(model, plain, rows(device, dtype).detach())
    kind = "RMSNorm" if form in RMS_NORMS else "LayerNorm"
    assert outcomes(model) == {"model": f"replaced by hotlayers.nn.{kind}"}


@pytest.mark.parametrize("form", OTHERS)
def test_a_module_that_differs_is_left_alone(form):
    model, plain = pair(written(OTHERS[form]))
    assert type(model) is type(plain)
    assert not is_taken(model, plain, rows())


@given(st.data())
@pytest.mark.filterwarnings("ignore")
def test_any_input(device, data):
    dtype, forward = data.draw(st.sampled_from(TYPES)), data.draw(st.sampled_from([*NORMS]))
    model, plain = pair(written(NORMS[forward]).to(data.draw(st.sampled_from(TYPES))), device)
    for _ in range(3):  # A later input must not get an earlier one's choice.
        leading = data.draw(st.lists(st.integers(1, 3), max_size=3))
        x = odd_tensor(data, (*leading, WIDTH), dtype, device)
        with torch.autocast(device.type, torch.bfloat16, data.draw(st.booleans())):
            assert_same_outcome(outcome_of(model, x), outcome_of(plain, x))


def test_a_norm_of_channels_is_taken_where_they_lie_last(device):
    model, plain = pair(written(channels_first), device)
    images = torch.randn(3, WIDTH, 4, 5, device=device, requires_grad=True)
    assert is_taken(model, plain, images.contiguous(memory_format=torch.channels_last))
    assert not is_taken(model, plain, images)
    assert not is_taken(model, plain, images[..., :1, :1].contiguous())  # It is in both formats.


def test_a_norm_of_heads_keeps_their_order(device):
    assert is_taken(*pair(Written(), device), rows(device).transpose(0, 1))


@pytest.mark.parametrize(
    ("forward", "dtype"),
    [
        (Written.forward, torch.float64),  # It rounds to float32.
        (lambda s, x: unit(x, s.eps), torch.float16),  # Its squares may overflow.
        (lambda s, x: unit(x, s.eps).bfloat16().float(), torch.float32),
        (lambda s, x: unit(x, s.eps).to(torch.int32) * s.weight, torch.float32),
        (lambda s, x: unit(x, s.eps) * s.weight[:, None], torch.float32),
        (lambda s, x: unit(x, s.eps) * s.weight[None, None, None], torch.float32),
        (lambda s, x: unit(x, s.eps) * s.weight[:1], torch.float32),
        (lambda s, x: unit(x, s.weight.abs()), torch.float32),
        (lambda s, x: unit(x, -1e-3), torch.float32),
    ],
)
def test_types_and_operands_that_we_would_treat_otherwise(forward, dtype):
    model, plain, x = *pair(written(forward).to(dtype)), rows(dtype=dtype)
    assert_same_outcome(outcome_of(model, x), outcome_of(plain, x), is_exact=True)


def test_a_weight_for_each_head():
    plain = Written()
    plain.weight = nn.Parameter(torch.randn(2, WIDTH))
    assert not is_taken(*pair(plain), rows()[:, :2])


def test_a_shape_that_is_an_argument():
    model, plain = pair(written(lambda s, x, shape: functional.layer_norm(x, shape)))
    assert not is_taken(model, plain, rows(), (WIDTH,))


def test_an_expanded_input_keeps_torchs_strides():
    assert not is_taken(*pair(Written()), rows()[:1].expand(3, -1, -1))


@pytest.mark.parametrize("is_learned", [False, True])
def test_what_torch_does_not_save_may_change_before_the_backward_pass(is_learned):
    def gradients(model):
        x = given.clone().requires_grad_(is_learned) * 1
        output = model(x)
        x += 1
        if not is_learned:
            with torch.no_grad():
                model.weight += 1
        return [output], torch.autograd.grad(output.float().sin().sum(), model.weight)

    (model, plain), given = pair(Written().bfloat16()), rows(dtype=torch.bfloat16).detach()
    assert_same_outcome(gradients(model), gradients(plain))


def test_a_change_of_type_after_accelerate_is_followed():
    model, plain = pair(written(t5))
    assert is_taken(model.bfloat16(), plain.bfloat16(), rows())
    for each in (model, plain):  # This passes by `to()`.
        each.weight.data = each.weight.data.float()
    assert not is_taken(model, plain, rows(dtype=torch.bfloat16))


@pytest.mark.parametrize(
    "change",
    [
        lambda m: setattr(m, "eps", 2.0),
        lambda m: setattr(m, "weight", nn.Parameter(torch.arange(8.0)[:, None])),
        lambda m: m.register_forward_hook(lambda _, args, output: output * args[0]),
        lambda m: m.register_forward_pre_hook(lambda _, args: args[0].sin()),
        lambda m: nn.utils.parametrize.register_parametrization(m, "weight", nn.Tanh()),
        lambda m: m.requires_grad_(False),
    ],
)
def test_later_changes(change):
    model, plain = pair(nn.Sequential(nn.Linear(WIDTH, WIDTH), Written(), nn.Linear(WIDTH, 2)))
    x = rows()
    assert is_taken(model, plain, x)
    change(model[1]), change(plain[1])
    assert_same_outcome(outcome_of(model, x), outcome_of(plain, x))


@pytest.mark.parametrize("is_early", [False, True])
def test_a_patched_method_runs(is_early, monkeypatch):
    model, plain = pair(Written())
    monkeypatch.setattr(torch.Tensor, "pow", lambda x, power: x.abs())
    assert not is_taken(accelerate(model) if is_early else model, plain, rows())


class Subclass(nn.LayerNorm):
    def forward(self, x, **keywords):
        return super().forward(x.permute(0, 2, 1), **keywords).permute(0, 2, 1)


class Explicit(Subclass):
    def forward(self, x):
        return super(Subclass, self).forward(x)


@pytest.mark.parametrize("kind", [Subclass, Explicit])
def test_a_subclass_that_calls_super(kind, monkeypatch):
    model, plain = pair(kind(WIDTH))
    assert is_taken(model, plain, rows())
    monkeypatch.setattr(nn.LayerNorm, "forward", lambda self, x: x * self.weight * 3)
    assert not is_taken(model, plain, rows())


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_copies_state_and_revert(duplicate):
    model, plain = pair(nn.Sequential(Written(), nn.Linear(WIDTH, 2)))
    assert is_taken(other := duplicate(model), plain, rows())
    assert list(other.state_dict()) == list(plain.state_dict())
    assert not is_taken(hotlayers.revert(other), plain, rows())
    assert [type(each) for each in other.modules()] == [type(each) for each in plain.modules()]
    assert vars(other[0]).keys() == vars(plain[0]).keys()


def test_a_skipped_norm_is_left_alone():
    plain = nn.Sequential(Written(), nn.Linear(WIDTH, 2))
    assert not is_taken(accelerate(copy.deepcopy(plain), skip=[Written]), plain, rows())


@pytest.mark.parametrize(
    "tool",
    [
        lambda model, x: torch.compile(model, fullgraph=True, backend="aot_eager"),
        lambda model, x: torch.export.export(model, (x,)).module(),
        lambda model, x: torch.fx.symbolic_trace(model),
        lambda model, x: torch.jit._script.script(model),
        lambda model, x: torch.jit._trace.trace(model, x, check_trace=False),
        lambda model, x: torch.func.vmap(model),
    ],
)
@pytest.mark.parametrize("force", [False, True])
@pytest.mark.filterwarnings("ignore")
def test_torchs_tools_see_the_models_own_code(tool, force, monkeypatch):
    monkeypatch.setattr(hotlayers.settings, "force", force)
    (model, plain), x, results = pair(Written()), rows(), []
    torch.compiler.reset()
    assert not our_operators(lambda: results.append(tool(model, x)(x)))
    torch.testing.assert_close(results[0], plain(x))


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_checkpointing_from_the_first_call(is_reentrant):
    (model, plain), x = pair(Written()), rows()
    for each in (model, plain):
        checkpoint(each, x, use_reentrant=is_reentrant).sin().sum().backward()
    torch.testing.assert_close(model.weight.grad, plain.weight.grad, rtol=1e-4, atol=1e-4)


def test_the_cpu_runs_the_models_own_code(shipped_rules):
    assert not is_taken(*pair(Written()), torch.randn(2**18, WIDTH))


@pytest.fixture
def as_on_a_gpu(shipped_rules, monkeypatch):
    monkeypatch.setattr(devices, "may_take", torch.is_tensor)
    monkeypatch.setattr(devices, "card_of", lambda device: rules.Card(True, 132))


def without_a_weight(forward):
    model = written(forward)
    del model.weight
    return accelerate(model)


def test_a_gpu_asks_the_rules(as_on_a_gpu):
    model = without_a_weight(lambda s, x: unit(x, s.eps))
    inputs = [torch.ones(rows, 1024) for rows in (5000, 4000, 10)]
    inputs.append(torch.ones(2, 2500, 1024).transpose(0, 1))  # It may need a copy.
    taken = [bool(our_operators(functools.partial(model, each))) for each in inputs * 2]
    assert taken == [True, False, False, False] * 2


@pytest.mark.parametrize(("count", "callers"), [(1, []), (16, ["blocks"])])
def test_only_a_large_plan_runs_for_small_norms(as_on_a_gpu, count, callers):
    def note(frame, event, _):
        if event == "call" and frame.f_code.co_name == "_first_plan":
            planned.append(frame.f_locals["state"].module)

    layers = (nn.LayerNorm(8), nn.Linear(8, 8), nn.GELU(), nn.Tanh())
    blocks = nn.Sequential(*(copy.deepcopy(nn.Sequential(*layers)) for _ in range(count)))
    (model, plain), planned = pair(nn.Sequential(OrderedDict(stem=nn.Tanh(), blocks=blocks))), []
    x = torch.randn(2, 8, requires_grad=True)
    assert_same_outcome(outcome_of(model, x), outcome_of(plain, x), is_exact=True)
    sys.setprofile(note)
    try:
        model(x)
    finally:
        sys.setprofile(None)
    assert planned == list(map(model.get_submodule, callers))


def test_the_size_that_counts_is_that_of_the_norms_input(as_on_a_gpu):
    model = without_a_weight(lambda s, other, x: unit(x, s.eps))
    assert our_operators(lambda: model(torch.ones(1), torch.ones(5000, 1024)))


@pytest.mark.parametrize(
    "make",
    [
        lambda: (torch.eye(WIDTH).to_sparse(),),
        lambda: (torch.nested.nested_tensor([torch.ones(2**18, WIDTH)]),),
        lambda: (),
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_arguments_that_have_no_plain_size(make, as_on_a_gpu):
    model, plain = pair(Written())
    assert outcome_of(model, *make()) == outcome_of(plain, *make())


def test_the_report_says_why_a_norm_is_left():
    class OtherRMSNorm(Written):
        def forward(self, x):
            return x / (mean(x * x).sqrt() + self.eps)

    class CountingRMSNorm(Written):
        def forward(self, x):
            self.calls = 1
            return unit(x, self.eps)

    lines = outcomes(nn.Sequential(OtherRMSNorm(), CountingRMSNorm(), written(OTHERS["sum"])))
    assert lines.keys() == {"0", "1"}
    assert lines["0"] == "left alone: its steps are not those of a LayerNorm or an RMSNorm"
    assert lines["1"].endswith("sets the attribute calls")
