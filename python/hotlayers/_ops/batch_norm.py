"""Runs a torch batch norm's steps on the compiled operators, over a tensor's last axis."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, distributed

from hotlayers._ops.activations import ActivationFunction, arguments_of
from hotlayers._ops.derivatives import apply_linear, needs_formula, pull_back, widened, with_value
from hotlayers._ops.native import backward_ops, check_one_device, flags, operators, ops

Norm = torch.nn.BatchNorm1d | torch.nn.BatchNorm2d | torch.nn.SyncBatchNorm

TENSOR_NAMES = ("weight", "bias", "running_mean", "running_var", "num_batches_tracked")
_named_tensors = operator.itemgetter(*TENSOR_NAMES)


def tensors_of(norm: Any) -> tuple[Any, ...]:
    """For a norm that computes none of them. To read them as attributes takes far longer."""
    table = norm._parameters | norm._buffers
    if not norm.__dict__.keys().isdisjoint(TENSOR_NAMES):  # An attribute comes before the tables.
        table |= norm.__dict__
    tensors: tuple[Any, ...] = _named_tensors(table)
    return tensors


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


class Saved(NamedTuple):
    """What the backward pass needs of the forward pass."""

    input: Tensor
    coefficients: Tensor
    statistics: Statistics
    relu: bool
    output: Tensor | None
    """Kept for a ReLU after a residual. Otherwise the input tells what the ReLU cut off."""
    activation: ActivationFunction | None = None


def find_coefficients(
    norm: Norm, affine: Sequence[Tensor | None], input: Tensor, sums: Tensor | None
) -> tuple[Tensor, Statistics]:
    """`affine` is the norm's weight and bias. With the input's sums, it updates the averages."""
    rows = input.numel() // max(input.shape[-1], 1)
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

    def of_input(self, saved: Saved) -> Tensor:
        last = (*self.rest, flags(), *arguments_of(saved.activation))
        gradient: Tensor = backward_ops.batch_norm_backward(
            saved.input, saved.coefficients, self.output, *last
        )
        return gradient


def wanted_types(tensors: Sequence[Tensor | None]) -> list[torch.dtype | None]:
    """The type of each tensor's gradient, or None where none is wanted."""
    return [each.dtype if each is not None and each.requires_grad else None for each in tensors]


def sum_gradients(
    saved: Saved, output_grad: Tensor, types: Sequence[torch.dtype | None]
) -> Gradients:
    """`types` are those of the weight's and the bias's gradients, or None if not wanted."""
    input, coefficients, statistics, relu, output, activation = saved
    output_grad = output_grad.contiguous()
    found = iter(
        backward_ops.batch_norm_grad_sums(
            input,
            coefficients,
            output_grad,
            output,
            relu,
            *types,
            flags(),
            *arguments_of(activation),
        )
    )
    sums = next(found)
    weight_grad, bias_grad = (None if each is None else next(found) for each in types)
    if output is not None:
        output_grad, relu = next(found), False
    if statistics.group is not None:
        distributed.all_reduce(sums, group=statistics.group)
    rest = (sums if statistics.from_batch else None, statistics.total_rows, relu)
    return Gradients(weight_grad, bias_grad, sums, output_grad, rest)


def kernel_gradients(
    saved: Saved, output_grad: Tensor, types: Sequence[torch.dtype | None], wanted: Sequence[bool]
) -> list[Tensor | None]:
    """The gradients of the input, the weight, the bias and the residual."""
    found = sum_gradients(saved, output_grad, types)
    input_grad = found.of_input(saved) if wanted[0] else None
    return [input_grad, found.weight, found.bias, found.output if wanted[3] else None]


def formula_gradients(
    make_input: Callable[..., Tensor],
    operands: Sequence[Tensor | None],
    saved: Saved,
    output_grad: Tensor,
    wanted: Sequence[bool],
    bias: Tensor | None = None,
) -> list[Tensor | None]:
    """Differentiable gradients of the operands, the norm's bias and the residual.

    The last operand is the norm's weight, and `make_input` makes the norm's input of the others.
    The statistics and the ReLU's mask keep the values of the forward pass, and nothing is updated.
    Only an activation other than ReLU needs the norm's `bias`.
    """
    scale, shift, _, _ = saved.coefficients.unbind()
    if saved.relu:
        output = torch.addcmul(shift, saved.input, scale) if saved.output is None else saved.output
        output_grad = torch.where(output > 0, output_grad, 0)

    def formula(*operands: Tensor) -> list[Tensor]:
        *others, weight = operands
        standard = _standardize(widened(with_value(make_input(*others), saved.input)), saved)
        return [standard if weight is None else standard * weight]

    def activated(*operands: Tensor) -> list[Tensor]:
        *others, bias = operands
        (output,) = formula(*others)
        output = output if bias is None else output + bias
        assert saved.activation is not None
        out_of_place = saved.activation._replace(inplace=False)
        return [out_of_place(with_value(output, torch.addcmul(shift, saved.input, scale)))]

    *wanted, wants_bias, wants_residual = wanted
    wide_grad = widened(output_grad)
    if saved.activation is not None:
        return [*pull_back(activated, (*operands, bias), (*wanted, wants_bias), [wide_grad]), None]
    return [
        *pull_back(formula, operands, wanted, [wide_grad]),
        _sum_rows(wide_grad) if wants_bias else None,
        output_grad if wants_residual else None,
    ]


def _standardize(input: Tensor, saved: Saved) -> Tensor:
    _, _, mean, inverse_deviation = saved.coefficients.detach().unbind()
    from_batch, group, total_rows = saved.statistics
    if not from_batch:
        return (input - mean) * inverse_deviation

    def average(values: Tensor) -> Tensor:
        if total_rows is None:
            return _sum_rows(values) / max(math.prod(values.shape[:-1]), 1)
        return apply_linear(_sum_rows(values), all_reduce, all_reduce) / total_rows

    def all_reduce(values: Tensor) -> Tensor:
        distributed.all_reduce(total := values.clone(), group=group)
        return total

    centred = input - with_value(average(input), mean)
    return centred * with_value(average(centred.square()), inverse_deviation**-2).rsqrt()


def _sum_rows(values: Tensor) -> Tensor:
    return values.sum(tuple(range(values.dim() - 1)))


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


class _BatchNorm(torch.autograd.Function):
    """All of a norm's steps, with statistics that processes may share."""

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
    return _BatchNorm.apply(input, norm.weight, norm.bias, residual, norm, relu)


def _save(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    input, *affine, residual, coefficients, from_batch, ctx.relu = inputs
    ctx.types, ctx.statistics = wanted_types(affine), Statistics(from_batch)
    masks = output if ctx.relu and residual is not None else None
    ctx.save_for_backward(input, affine[0], coefficients, masks)


def _backward(ctx: Any, output_grad: Tensor) -> tuple[Tensor | None, ...]:
    input, weight, coefficients, output = ctx.saved_tensors
    wanted = ctx.needs_input_grad
    saved = Saved(input, coefficients, ctx.statistics, ctx.relu, output)
    if needs_formula((output_grad,)):
        gradients = formula_gradients(lambda x: x, (input, weight), saved, output_grad, wanted[:4])
        return *gradients, *[None] * 3
    return *kernel_gradients(saved, output_grad, ctx.types, wanted), *[None] * 3


def _like_input(input: Tensor, *arguments: Any) -> Tensor:
    return input.new_empty(input.shape)


def _sums_shape(input: Tensor, flags: int) -> Tensor:
    return input.new_empty(2, input.shape[-1], dtype=torch.float64)


def new_coefficients(input: Tensor) -> Tensor:
    """For shape functions."""
    dtype = torch.promote_types(input.dtype, torch.float32)
    return input.new_empty(4, input.shape[-1], dtype=dtype)


def _coefficients_shape(input: Tensor, *arguments: Any) -> Tensor:
    check_one_device("batch_norm", (input, *arguments[:7]))
    return new_coefficients(input)


def _grad_sums_shapes(input: Tensor, coefficients: Tensor, *arguments: Any) -> list[Tensor]:
    _, output, _, *types = arguments[:5]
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
