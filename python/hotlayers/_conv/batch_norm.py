"""Runs a torch batch norm's steps on the compiled operators, over a tensor's last axis."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, distributed

from hotlayers._native import check_one_device, flags, operators, ops, refuse_create_graph

Norm = torch.nn.BatchNorm1d | torch.nn.BatchNorm2d | torch.nn.SyncBatchNorm


def uses_batch(norm: Norm) -> bool:
    return norm.training or norm.running_mean is None


def is_updated(norm: Norm) -> bool:
    return norm.training and norm.track_running_stats


def check_rows(rows: int) -> None:
    if rows == 1:
        raise ValueError("batch_norm: there is 1 value for each channel, expected more in training")


def group_of(norm: Norm) -> distributed.ProcessGroup | None:
    """The processes that share this batch, if there are several."""
    if not (isinstance(norm, torch.nn.SyncBatchNorm) and norm.training):
        return None
    if not (distributed.is_available() and distributed.is_initialized()):
        return None
    group = norm.process_group or distributed.group.WORLD
    return group if distributed.get_world_size(group) > 1 else None


class Statistics(NamedTuple):
    """What the backward pass needs to know of the coefficients' origin."""

    from_batch: bool
    group: distributed.ProcessGroup | None = None
    total_rows: Tensor | None = None


def find_coefficients(
    norm: Norm, affine: Sequence[Tensor | None], input: Tensor, sums: Tensor | None
) -> tuple[Tensor, Statistics]:
    """`affine` is the norm's weight and bias. With the input's sums, it updates the averages."""
    rows = input.numel() // norm.num_features
    group, total_rows = group_of(norm), None
    if sums is not None and group is not None:
        message = torch.cat([sums.flatten(), sums.new_full((1,), rows)])
        distributed.all_reduce(message, group=group)
        sums, total_rows = message[:-1].view(2, -1), message[-1]
    elif sums is not None:
        check_rows(rows)

    buffers = (norm.running_mean, norm.running_var, norm.num_batches_tracked)
    if sums is not None and not is_updated(norm):
        buffers = (None, None, None)
    arguments = (input, sums, total_rows, *affine, *buffers, norm.eps, norm.momentum, flags())
    coefficients = operators().batch_norm_coefficients(*arguments)
    return coefficients, Statistics(sums is not None, group, total_rows)


class Gradients(NamedTuple):
    """What the backward pass's first step finds."""

    weight: Tensor | None
    bias: Tensor | None
    sums: Tensor
    output: Tensor
    """If there was a residual, this is from before the ReLU, and also the residual's."""
    rest: tuple[Tensor | None, Tensor | None, bool]
    """The second step's sums, rows and ReLU."""

    def of_input_bias(self, coefficients: Tensor, dtype: torch.dtype | None) -> Tensor | None:
        """For a bias before the norm. The batch's mean would take it out again."""
        if dtype is None:
            return None
        if self.rest[0] is not None:
            return self.sums.new_zeros(self.sums.shape[1], dtype=dtype)
        return (coefficients[0] * self.sums[0]).to(dtype)


def wanted_types(tensors: Sequence[Tensor | None]) -> list[torch.dtype | None]:
    """Of their gradients."""
    return [each.dtype if each is not None and each.requires_grad else None for each in tensors]


def sum_gradients(
    input: Tensor,
    coefficients: Tensor,
    statistics: Statistics,
    relu: bool,
    output: Tensor | None,
    output_grad: Tensor,
    types: Sequence[torch.dtype | None],
) -> Gradients:
    """`output` is for a ReLU after a residual. `types` are of the weight and bias, if wanted."""
    output_grad = output_grad.contiguous()
    found = iter(
        ops.batch_norm_grad_sums(input, coefficients, output_grad, output, relu, *types, flags())
    )
    sums = next(found)
    weight_grad, bias_grad = (None if each is None else next(found) for each in types)
    if output is not None:
        output_grad, relu = next(found), False
    if statistics.group is not None:
        distributed.all_reduce(sums, group=statistics.group)
    rest = (sums if statistics.from_batch else None, statistics.total_rows, relu)
    return Gradients(weight_grad, bias_grad, sums, output_grad, rest)


@torch.library.custom_op("hotlayers::batch_norm", mutates_args=())
def traced_batch_norm(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    coefficients: Tensor,
    from_batch: bool,
    relu: bool,
) -> Tensor:
    """The coefficients hold the weight and the bias, which come along to get their gradients."""
    output: Tensor = ops.batch_norm_apply(input, coefficients, residual, relu, flags())
    return output


class _Eager(torch.autograd.Function):
    """The same, for statistics that processes may share."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Any:
        input, *affine, residual, norm, relu = arguments
        sums = ops.batch_norm_sums(input, flags()) if uses_batch(norm) else None
        coefficients, statistics = find_coefficients(norm, affine, input, sums)
        output = ops.batch_norm_apply(input, coefficients, residual, relu, flags())
        _save(ctx, (*arguments[:4], coefficients, statistics.from_batch, relu), output)
        ctx.statistics = statistics
        return output

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[Tensor | None, ...]:
        return _backward(ctx, *gradients)[:6]


def normalize(norm: Norm, input: Tensor, residual: Tensor | None, relu: bool) -> Any:
    """relu(norm(input) + residual), apart from any convolution."""
    return _Eager.apply(input, norm.weight, norm.bias, residual, norm, relu)


def _save(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    input, *affine, residual, coefficients, from_batch, ctx.relu = inputs
    ctx.types, ctx.statistics = wanted_types(affine), Statistics(from_batch)
    ctx.save_for_backward(
        input, coefficients, output if ctx.relu and residual is not None else None
    )


def _backward(ctx: Any, output_grad: Tensor) -> tuple[Tensor | None, ...]:
    refuse_create_graph("batch norm")
    input, coefficients, output = ctx.saved_tensors
    wanted = ctx.needs_input_grad
    norm = (input, coefficients, ctx.statistics, ctx.relu, output)
    found = sum_gradients(*norm, output_grad, ctx.types)
    input_grad = None
    if wanted[0]:
        input_grad = ops.batch_norm_backward(
            input, coefficients, found.output, *found.rest, flags()
        )
    return input_grad, found.weight, found.bias, found.output if wanted[3] else None, *[None] * 3


def _like_input(input: Tensor, *arguments: Any) -> Tensor:
    return input.new_empty(input.shape)


def _sums_shape(input: Tensor, flags: int) -> Tensor:
    return input.new_empty(2, input.shape[-1], dtype=torch.float64)


def _coefficients_shape(input: Tensor, *arguments: Any) -> Tensor:
    check_one_device("batch_norm", (input, *arguments[:7]))
    return input.new_empty(
        4, input.shape[-1], dtype=torch.promote_types(input.dtype, torch.float32)
    )


def _grad_sums_shapes(input: Tensor, coefficients: Tensor, *arguments: Any) -> list[Tensor]:
    _, output, _, *types, _ = arguments
    results = [coefficients.new_empty(2, input.shape[-1])]
    results += [input.new_empty(input.shape[-1], dtype=each) for each in types if each]
    return results if output is None else [*results, _like_input(input)]


traced_batch_norm.register_fake(_like_input)
traced_batch_norm.register_autograd(_backward, setup_context=_save)
torch.library.register_fake("hotlayers::batch_norm_sums", _sums_shape)
torch.library.register_fake("hotlayers::batch_norm_coefficients", _coefficients_shape)
torch.library.register_fake("hotlayers::batch_norm_apply", _like_input)
torch.library.register_fake("hotlayers::batch_norm_grad_sums", _grad_sums_shapes)
torch.library.register_fake("hotlayers::batch_norm_backward", _like_input)
