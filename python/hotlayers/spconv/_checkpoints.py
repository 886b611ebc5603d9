from collections import OrderedDict
from collections.abc import Mapping

import torch
from torch import nn

from hotlayers.spconv.conv import SparseConvolution


def convert_spconv1_state_dict(
    model: nn.Module, state_dict: Mapping[str, torch.Tensor]
) -> dict[str, torch.Tensor]:
    """A state dict saved with spconv 1.x, in the form that `model.load_state_dict` takes.

    The weights of `model`'s sparse convolutions go from [*kernel, Cin, Cout] to
    [Cout, *kernel, Cin]. Other entries pass through, and `state_dict` is left as it is.
    """
    layers = {
        path: layer
        for path, layer in model.named_modules(remove_duplicate=False)
        if isinstance(layer, SparseConvolution)
    }
    if not layers:
        raise ValueError(
            f"convert_spconv1_state_dict: model is a {type(model).__name__} without a convolution "
            "of hotlayers.spconv, expected at least one"
        )
    keys = {path: f"{path}.weight" if path else "weight" for path in layers}
    if not any(key in state_dict for key in keys.values()):
        raise ValueError(
            f"convert_spconv1_state_dict: state_dict's keys begin {list(state_dict)[:3]}, expected "
            f"the model's, such as {next(iter(keys.values()))!r}. Unwrap it, or strip its prefix"
        )

    converted = OrderedDict(state_dict)
    metadata = dict(getattr(state_dict, "_metadata", {}))
    for path, key in keys.items():
        if key in state_dict:
            converted[key] = _convert_weight(layers[path], key, state_dict[key])
            # mmdetection3d's loader would permute a weight of an older version once more.
            metadata[path] = {"version": layers[path]._version}
    vars(converted)["_metadata"] = metadata
    return converted


def _convert_weight(layer: SparseConvolution, key: str, weight: torch.Tensor) -> torch.Tensor:
    expected = [*layer.weight.shape[1:], layer.out_channels]
    if list(weight.shape) != expected:
        hint = ". It has the 2.x layout already" if weight.shape == layer.weight.shape else ""
        raise ValueError(
            f"convert_spconv1_state_dict: {key} has shape {list(weight.shape)}, expected "
            f"{expected}: [*kernel, Cin, Cout]{hint}"
        )
    if layer.conv1x1 and layer.groups == 1:
        # Both versions read this weight's memory as [Cin, Cout], so its values must stay in place.
        return weight.reshape(layer.weight.shape)
    return weight.movedim(-1, 0).contiguous()
