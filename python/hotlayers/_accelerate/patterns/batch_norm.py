"""Fuses each batch norm that no convolution of ours took with its add and its activation."""

from torch import nn

from hotlayers._accelerate.lowering.batch_norm import BatchNorm
from hotlayers._accelerate.patterns.activations import with_activation
from hotlayers._accelerate.patterns.nodes import replace
from hotlayers._accelerate.patterns.unit import RELUS, match_tail, norm_objection
from hotlayers._accelerate.trace.tracer import Tracer

BATCH_NORM = nn.BatchNorm2d


def fuse_all(tracer: Tracer) -> dict[nn.Module, str]:
    """Returns the report's line for each norm that it took."""
    outcomes: dict[nn.Module, str] = {}
    for node in list(tracer.graph.nodes):
        norm = node.meta.get("module")
        if isinstance(norm, BATCH_NORM) and not norm_objection(
            node, (BATCH_NORM,), tracer.read_buffers
        ):
            found = with_activation(match_tail([node], RELUS), tracer.guards)
            layer = BatchNorm(norm, found.add, found.relu, found.activation, found.relu_copies)
            fused = replace(found.members, layer, (*node.args, *found.residual))
            fused.target, fused.meta["plain"] = layer.run, (fused.op, layer.run_plain)
            steps = ", with " * bool(found.tail) + ", ".join(found.tail)
            outcomes[norm] = f"replaced by our batch norm{steps}"
    return outcomes
