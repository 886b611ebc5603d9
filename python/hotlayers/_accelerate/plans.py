"""Traces a module's forward, fuses what it can, and keeps the reasons for the rest."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import nn

from hotlayers._accelerate.bypass import compile_with_bypass
from hotlayers._accelerate.head_start import with_head_start
from hotlayers._accelerate.lowering.norm_gate import Entry
from hotlayers._accelerate.patterns import Fusion
from hotlayers._accelerate.trace.tracer import Tracer, explain


class Plan(NamedTuple):
    """A forward with fused layers, and the test of all that it takes for granted."""

    holds: Callable[[tuple[Any, ...]], bool]
    run: Callable[..., Any]
    entry: Entry | None
    """A test that `holds` begins with, and that may run before all else."""


@dataclass
class Findings:
    """What planning learned, for the report."""

    fused: dict[nn.Module, str] = field(default_factory=dict)
    """For a convolution, the steps that joined it. For a norm, its line of the report."""
    refused: dict[nn.Module, str] = field(default_factory=dict)
    """For a convolution, why nothing did."""
    paired: set[nn.Module] = field(default_factory=set)
    """The batch norms that were seen to follow a convolution."""
    failed: dict[nn.Module, str] = field(default_factory=dict)
    """For a module, why its forward could not be followed."""


def make_plans(module: nn.Module, skipped: frozenset[nn.Module], findings: Findings) -> list[Plan]:
    """One for each mode, if the forward reads `training`. They take in the children's forwards."""
    plans, fusions = [], []
    for training in (True, False):
        tracer = Tracer(module, training, skipped)
        try:
            tracer.trace()
        except Exception as error:
            findings.failed[module] = explain(f"the forward of {type(module).__name__}", error)
        else:
            findings.failed = tracer.hidden | findings.failed
            fusions.append(Fusion(tracer))
            if fusions[-1].fused:
                holds = with_head_start(tracer.graph, tracer.guards.compile())
                run = compile_with_bypass(tracer.graph, module)
                plans.append(Plan(holds, run, fusions[-1].entry))
        if not tracer.reads_mode:
            break
    for fusion in fusions:
        findings.refused |= fusion.refused
        findings.paired |= fusion.paired
        if fusion.fused:  # This plan runs, not a child's.
            for layer in (*fusion.refused, *fusion.paired):
                findings.fused.pop(layer, None)
    for fusion in fusions:
        findings.fused |= fusion.fused
    return plans
