"""All that a caller can see of a module's call, to compare with the plain module's."""

import torch
from hypothesis import strategies as st
from torch.utils._pytree import tree_leaves

_TYPES = [torch.float32, torch.float64, torch.bfloat16, torch.float16]
_TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 2e-2, torch.bfloat16: 1e-1}


def our_operators(call):
    """Their names, in the order in which they ran."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        call()
    return [event.name for event in profile.events() if event.name.startswith("hotlayers::")]


def odd_tensor(data, shape, dtype, device):
    """With its axes in any order, perhaps with gaps, and now and then of another shape or type."""
    shape = list(shape)
    if shape and data.draw(st.integers(0, 11)) == 5:
        shape[data.draw(st.integers(0, len(shape) - 1))] = data.draw(st.sampled_from([0, 1, 7]))
    if data.draw(st.integers(0, 7)) == 5:
        dtype = data.draw(st.sampled_from([*_TYPES, torch.int64, torch.complex64]))
    order = data.draw(st.just(range(len(shape))) | st.permutations(range(len(shape))))
    step = data.draw(st.sampled_from([1, 1, 2]))
    whole = torch.randn([shape[axis] * step for axis in order], device=device).to(dtype)
    tensor = whole[tuple(slice(shape[axis]) for axis in order)]
    tensor = tensor.permute([list(order).index(axis) for axis in range(len(shape))])
    return tensor.detach().requires_grad_(tensor.is_floating_point())


def _floats(tree):
    leaves = tree_leaves(tree)
    return [each for each in leaves if torch.is_tensor(each) and each.is_floating_point()]


def outcome_of(module, *args):
    """The error's kind and words. Or the outputs, and then their gradients and the buffers."""
    try:
        outputs = _floats(module(*args))
    except Exception as error:
        return type(error), str(error)
    inputs = [each for each in (*_floats(args), *module.parameters()) if each.requires_grad]
    gradients = []
    if inputs and outputs and outputs[0].requires_grad:
        ramps = [torch.arange(each.numel()).cos().view(each.shape).to(each) for each in outputs]
        try:
            gradients = torch.autograd.grad(outputs, inputs, ramps, materialize_grads=True)
        except RuntimeError as error:  # On a GPU, torch refuses some types only in this pass.
            return type(error), str(error)
    return outputs, [*gradients, *(each.clone() for each in module.buffers())]


def assert_same_outcome(actual, expected, is_exact=False):
    if not isinstance(expected[0], list) or not isinstance(actual[0], list):
        assert actual == expected
        return
    for ours, theirs in zip(actual[0], expected[0], strict=True):
        assert _strides(ours) == _strides(theirs)
        assert ours.requires_grad == theirs.requires_grad
    pairs = list(zip([*actual[0], *actual[1]], [*expected[0], *expected[1]], strict=True))
    tolerance = max((_TOLERANCES.get(theirs.dtype, 0) for _, theirs in pairs), default=0)
    for ours, theirs in pairs:
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        error = (ours.double() - theirs.double()).norm()
        assert error <= (0 if is_exact else tolerance * max(theirs.double().norm(), 1))


def _strides(tensor):
    """Those of axes of one element count only as far as they tell the memory format."""
    if tensor.numel() == 0:
        return None
    strides = [each for each, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1]
    return strides, torch._prims_common.suggest_memory_format(tensor)
