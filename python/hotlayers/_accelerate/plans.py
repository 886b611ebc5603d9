"""Plans each module's forward, and keeps the reasons."""

from torch import nn

from hotlayers._accelerate.fusion import Fusion
from hotlayers._accelerate.modules import Plan, adopt, class_of, state_of
from hotlayers._accelerate.tracer import Tracer, has_convolution
from hotlayers._accelerate.values import UnprovableError


class Planner:
    def __init__(self) -> None:
        self._fused: dict[nn.Module, str] = {}
        self._refused: dict[nn.Module, str] = {}
        self._done: set[nn.Module] = set()

    def outcome(self, conv: nn.Module) -> str:
        if conv in self._fused:
            return f"fused with {self._fused[conv]}"
        return f"left alone: {self._refused.get(conv, 'no forward was seen to call it')}"

    def plan_all(self, module: nn.Module) -> None:
        """A plan takes in the children's forwards. Theirs serve when it does not hold."""
        if module not in self._done:
            self._done.add(module)
            for child in module.children():
                self.plan_all(child)
            self.plan(module)

    def plan(self, module: nn.Module) -> None:
        if (state := state_of(module)) is not None:
            state.plans = []
        if not has_convolution(module) or class_of(module).forward is nn.Module.forward:
            return
        for training in (True, False):
            tracer = Tracer(module, training)
            try:
                arity = tracer.trace()
            except Exception as error:
                reason = error if isinstance(error, UnprovableError) else f"raised {error!r}"
                for each in module.modules():
                    self._refused.setdefault(
                        each, f"the forward of {type(module).__name__} {reason}"
                    )
            else:
                self._install(module, tracer, arity)
            if not tracer.reads_mode:
                break

    def _install(self, module: nn.Module, tracer: Tracer, arity: int) -> None:
        fusion = Fusion(tracer)
        self._fused |= fusion.fused
        self._refused |= fusion.refused
        if fusion.fused:
            code = tracer.graph.python_code("self")
            exec(code.src, code.globals)
            state, run = adopt(module), code.globals["forward"].__get__(tracer.root)
            state.plans.append(Plan(tracer.guards.freeze(module, arity), run))
