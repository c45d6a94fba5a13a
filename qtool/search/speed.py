"""The time of a candidate on the target, and leaving in float what int8 would slow down."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from qtool.config.schema import FLOAT, Choice, Choices
from qtool.feeds import Feed
from qtool.formats.format import LayerFormat, NodePlan
from qtool.graph.query import operand, shape_of
from qtool.ops.layers.product import PRODUCT
from qtool.ops.sizes import Sizes
from qtool.ops.table import spec_of
from qtool.ops.work import multiply_adds
from qtool.plan.node_info import NodeInfo
from qtool.plan.types import Plan
from qtool.progress import track
from qtool.runtime.session import Session
from qtool.runtime.timing import alternate
from qtool.search.candidates import Candidates
from qtool.search.regions import Regions, Switch
from qtool.targets.costs import layer_shape, node_costs
from qtool.targets.kernels import LayerShape
from qtool.targets.target import FLOAT_PRICES, INT8_PRICES, Target

_SLOWER = "int8 would not be faster here, counting the passes that convert to it and back"
_TIMED_SLOWER = "int8 was not faster here when timed on the CPU that made this model"
# From a CPU on which int8 kernels are nearly free, to one on which they never pay.
_INT8_FACTORS = (1.0, 0.01, 0.35, 0.6, 1.5, 2.2, 1e3)
_CLEARLY_FASTER = 1.02


@dataclass(frozen=True)
class Corrections:
    """What timings on the target have shown: how many times its price some `nodes` take in int8, and all int8 does."""

    nodes: Mapping[str, float] = field(default_factory=dict)
    int8_factor: float = 1.0


class SpeedModel:
    """Times are shares of the float model's. Nodes for which the user set a path stay as they are.

    Unless it `decides`, no node goes to float for speed, and so none counts as faster there.
    """

    def __init__(
        self,
        candidates: Candidates,
        start: Choices,
        sizes: Sizes,
        target: Target,
        corrections: Corrections,
        *,
        decides: bool,
    ) -> None:
        self._candidates, self._sizes, self._target, self.decides = candidates, sizes, target, decides
        self._start = candidates.plan(start)
        self._regions = Regions(candidates.info, self._start, sizes, target, corrections.nodes)
        self._float_time = self._regions.float_time or 1.0
        self._work = {name: multiply_adds(known.node, sizes) for name, known in candidates.info.items()}
        self._all_work = sum(self._work.values()) or 1.0
        self.pinned = {name for name, choice in start.nodes.items() if choice.path}
        # Whoever asks for fewer than 8 bits wants the small file, on any CPU.
        narrow = {name for name, planned in self._start.nodes.items() if planned.format.bits < 8}
        # An expert that the traced feeds miss has no price, and other data will need it as quick as the others.
        experts = {name for name, known in candidates.info.items() if known.layer and known.layer.router}
        self._held = self.pinned | narrow | experts if decides else self._regions.leaders
        self._int8_factor = corrections.int8_factor
        self._reason = _SLOWER if corrections == Corrections() else _TIMED_SLOWER

    def time(self, plan: Plan, floats: Collection[str]) -> float:
        """Return the time of a plan in which `floats` were sent to float."""
        time = self._regions.time(self._switches(floats if self.decides else ())) or 1.0
        layers = [name for name, planned in plan.nodes.items() if planned.layer and planned.format.own_kernel]
        widened = [name for name in layers if plan.nodes[name].format.bits > self._start.nodes[name].format.bits]
        alike = sorted({*layers} - {*widened})
        time += sum(self._layer_time(plan, name) - self._layer_time(self._start, name) for name in alike)
        stored = (name for name, planned in plan.nodes.items() if planned.saves_only_space)
        time += sum(self._time_added_by(plan.nodes[name].weight_format, name) for name in widened)
        more_bits = self.time_added_by_bits(floats, 32)
        more_bits -= self.time_saved_by_storing(stored)
        return time / self._float_time + more_bits + (0.0 if self.decides else self._share_of_work(floats))

    def int8_prices(self, plan: Plan) -> dict[str, tuple[float, float]]:
        """Return the float and int8 nanoseconds of the plan's int8 nodes that may go to float for speed."""
        free = (name for name in self._regions.leaders if plan.nodes[name].format.own_kernel and name not in self._held)
        formats = {name: form.name if (form := plan.nodes[name].weight_format) else INT8_PRICES for name in free}
        info, target, sizes = self._candidates.info, self._target, self._sizes
        return {
            name: node_costs(target, info[name].node, info[name].layer, sizes, form) for name, form in formats.items()
        }

    def time_added_by_float(self, groups: Iterable[Collection[str]]) -> Iterator[float]:
        """Yield what it costs to send each group of nodes alone to float."""
        on = self._switches(())
        for nodes in groups:
            lost = max(self._regions.time_lost(on, nodes), 0.0) / self._float_time
            yield (lost if self.decides else self._share_of_work(nodes)) + self.time_added_by_bits(nodes, 32)

    def time_saved_by_storing(self, nodes: Iterable[str]) -> float:
        """Return what stored weights gain on float ones, where the runtime keeps them in 8 bits."""
        kept = [name for name in nodes if self._regions.storing[name]]
        fewer_bytes = self.time_added_by_bits(kept, 32) - self.time_added_by_bits(kept, 8)
        return sum(self._regions.storing[name] for name in kept) / self._float_time + fewer_bytes

    def time_added_by(self, form: LayerFormat, layers: Collection[str]) -> float:
        """Return what it costs to give these layers a format of more bits than they start with."""
        return sum(self._time_added_by(form, name) for name in layers) / self._float_time

    def time_added_by_bits(self, nodes: Iterable[str], bits: float) -> float:
        """Return what it costs to read that many bits a weight in those of the nodes that start with fewer than 8.

        Whoever asks for so few is bound by memory, where the time follows the bytes that are read.
        """
        narrow = {name: first for name in nodes if (first := self._start.nodes[name].format.bits) < 8}
        times = (self._layer_time(self._start, name) * (bits / first - 1) for name, first in narrow.items())
        return sum(times) / self._float_time

    def settle(self, choices: Choices, floats: Mapping[str, Choice]) -> Choices:
        """Return the choices with `floats` in float, each for its reason, and all else that is then faster in float."""
        on = self._switches(floats)
        off = [name for name in dict.fromkeys(self._regions.leaders.values()) if Switch(name) not in on]
        reasons = dict.fromkeys(off, Choice(reason=self._reason)) | dict(floats)
        in_float = {name: Choice(FLOAT).over(reason) for name, reason in reasons.items()}
        # Layers go first: most other nodes follow them by the rules, and need no choice of their own.
        choices = choices.with_nodes({name: in_float[name] for name in in_float if self._candidates.info[name].layer})
        nodes = self._candidates.plan(choices).nodes
        return choices.with_nodes({name: in_float[name] for name in in_float if nodes[name].int8})

    def time_candidates(self, choices: Choices, feeds: Sequence[Feed], threads: int) -> None:
        """Run what the prices would choose for quicker and slower int8 kernels, and go on with the winner's prices."""
        self._reason = _TIMED_SLOWER
        tried: list[Choices] = []
        best: tuple[float, Session] | None = None
        for factor in track(_INT8_FACTORS, "timing candidates", len(_INT8_FACTORS)):
            self._int8_factor = factor
            if (candidate := self.settle(choices, {})) in tried:
                continue
            tried.append(candidate)
            session = Session(self._candidates.build(self._candidates.plan(candidate)), threads)
            times = alternate([best[1], session], feeds, seconds=4, rounds=15) if best else None
            if best is None or (times is not None and np.median(times[:, 0] / times[:, 1]) > _CLEARLY_FASTER):
                best = factor, session
        self._int8_factor = best[0] if best else 1.0
        # Where the clock has overruled the prices, they must not undo its choice by calling float faster.
        self.decides &= self._int8_factor >= 1

    def _switches(self, floats: Collection[str]) -> set[Switch]:
        return self._regions.fastest(floats, self._held, self._int8_factor)

    def _time_added_by(self, form: LayerFormat | None, name: str) -> float:
        """Return nanoseconds. The time grows with the bytes that are read, and with all that the kernel does slower."""
        first, info = self._start.nodes[name].weight_format, self._candidates.info[name]
        if not (form and first and first.own_kernel and (shape := layer_shape(info.node, info.layer, self._sizes))):
            return 0.0
        slower = self._target.time_lost(shape, first.name, form.name) if first.bits >= 8 else 0.0
        return self._layer_time(self._start, name) * (max(form.bits, 8) / first.bits - 1) + slower

    def _share_of_work(self, nodes: Iterable[str]) -> float:
        return sum(self._work[name] for name in nodes) / self._all_work

    def _layer_time(self, plan: Plan, name: str) -> float:
        """Return a layer's time in nanoseconds, with the passes that its format and its smoothing add."""
        info, planned = self._candidates.info[name], plan.nodes[name]
        if not planned.layer or not planned.weight_format:
            return 0.0
        target, sizes, node = self._target, self._sizes, info.node
        time = node_costs(target, node, planned.layer, sizes, planned.weight_format.name)[1]
        per_input = target.passes.quantize if planned.reads else 0.0
        gain, values = plan.gains.get(planned.layer.input), sizes.elements(node.inputs[0])
        if gain and gain.strength and not gain.folded_into:
            per_input += target.other_operators[0]
        if gain and (block := gain.block):
            turning = LayerShape(PRODUCT, values / block, block, block, values, sizes.runs(node))
            readers = sum(bool(spec_of(reader).layer) for reader in operand(node, 0).consumers())
            time += (target.layer_time(turning, FLOAT_PRICES) + 2 * target.node * turning.calls) / readers
        per_output = target.other_operators[0] if adds_bias_apart(info, planned) else 0.0
        return time + per_input * values + per_output * sizes.elements(node.outputs[0])


def adds_bias_apart(info: NodeInfo, planned: NodePlan) -> bool:
    """Return whether a static product adds its bias in a pass of its own, which a dynamic one never does."""
    unfused = planned.reads and info.layer and info.layer.bias and spec_of(info.node).unfused_bias
    return bool(unfused) and None in (shape_of(info.node.inputs[0]) or (None,))
