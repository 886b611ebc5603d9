"""Finds the steps of a graph that our kernels do at once, and makes them one node."""

from torch import fx, nn
from torch.nn.modules.batchnorm import _BatchNorm

from hotlayers._accelerate import rules
from hotlayers._accelerate.inspection import interference
from hotlayers._accelerate.lowering.norm_gate import Entry
from hotlayers._accelerate.patterns import batch_norm, carriers, dense, sparse
from hotlayers._accelerate.patterns.batch_norm import BATCH_NORM
from hotlayers._accelerate.patterns.norm import NORMS, Norms
from hotlayers._accelerate.patterns.unit import NO_NORM, RETURNED, Match, guard_functions
from hotlayers._accelerate.trace.tracer import Tracer

__all__ = ["BATCH_NORM", "CONVOLUTIONS", "NORMS", "NO_NORM", "RETURNED", "Fusion", "objection"]

CONVOLUTIONS = (dense.CONVOLUTION, sparse.CONVOLUTION)


def objection(conv: nn.Module) -> str | None:
    """Why this convolution cannot be fused, whatever follows it."""
    if found := interference(conv):
        return f"it {found}"
    return (dense.objection if isinstance(conv, dense.CONVOLUTION) else sparse.objection)(conv)


class Fusion:
    """Rewrites the tracer's graph, and keeps what became of each convolution and norm."""

    def __init__(self, tracer: Tracer) -> None:
        graph = tracer.graph
        self.fused: dict[nn.Module, str] = {}
        self.refused: dict[nn.Module, str] = {}
        self.paired: set[nn.Module] = set()
        """The batch norms that follow a convolution."""
        self.entry: Entry | None = None
        """If only norms are fused, what tells whether that pays."""
        for node in reversed(graph.nodes):  # A method's look-up is no user of its owner.
            if "is_called" in node.meta and not node.users:
                graph.erase_node(node)
        patched = guard_functions(tracer.guards)
        for node in list(graph.nodes):
            if isinstance(conv := node.meta.get("module"), CONVOLUTIONS):
                following = (each.meta.get("module") for each in node.users)
                self.paired.update(each for each in following if isinstance(each, _BatchNorm))
                found = f"{patched} is patched" if patched else _fuse(node, conv, tracer)
                if isinstance(found, str):
                    self.refused[conv] = found
                else:
                    self.fused[conv] = found.steps
        dense.join(graph)
        sparse.join(tracer)
        norms = Norms()
        if not patched:
            norms.rewrite(tracer)
            self.fused |= batch_norm.fuse_all(tracer)
            carriers.lower_regions(graph)
        if self.fused or (norms.entry and _repays_its_guards(tracer, len(norms.outcomes))):
            if tracer.arity and not any(
                isinstance(each, sparse.CONVOLUTION) for each in self.fused
            ):
                tracer.guards.require("{}(args[0])", dense.may_pay, first=True)
        elif norms.entry and norms.needs_plan:
            gate, index = norms.entry
            self.entry = Entry(gate.may_pay, index)
            tracer.guards.require(f"{{}}(args[{index}])", gate.may_pay, first=True)
        else:
            return
        self.fused |= norms.outcomes


def _repays_its_guards(tracer: Tracer, norms: int) -> bool:
    sizes = [len(list(child.modules())) for child in tracer.root.children()]
    return rules.plan_pays(tracer.guards.modules, norms, max(sizes, default=0))


def _fuse(node: fx.Node, conv: nn.Module, tracer: Tracer) -> Match | str:
    if found := objection(conv):
        return found
    if "obstacle" in node.meta:
        return f"it {node.meta['obstacle']}"
    return (dense.fuse if isinstance(conv, dense.CONVOLUTION) else sparse.fuse)(node, tracer)
