"""Applies the rules to every node of a graph, on every branch, for one input that may be the mask."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import onnx_ir as ir

from qtool.graph.query import attribute, op_of, read_by, shape_of
from qtool.ops.patterns.tokens.bounds import ONE, ZERO, Bounds, truth
from qtool.ops.patterns.tokens.elementwise import ELEMENTWISE_RULES
from qtool.ops.patterns.tokens.facts import Facts, Leak, Origin, Place, either
from qtool.ops.patterns.tokens.fused import FUSED_RULES
from qtool.ops.patterns.tokens.lengths import Length
from qtool.ops.patterns.tokens.mixing import MIXING_RULES
from qtool.ops.patterns.tokens.moving import MOVING_RULES
from qtool.ops.patterns.tokens.sources import SOURCE_RULES, constant_facts
from qtool.ops.patterns.tokens.step import CannotFollow, Notes, Step
from qtool.ops.table import spec_of

RULES = SOURCE_RULES | ELEMENTWISE_RULES | MOVING_RULES | MIXING_RULES | FUSED_RULES
_LOOP_ROUNDS = 4


@dataclass(frozen=True)
class Coding:
    """The values with which a mask marks padding and real tokens."""

    padded: Bounds
    real: Bounds


ZERO_AT_PADDING, ONE_AT_PADDING = Coding(ZERO, ONE), Coding(ONE, ZERO)


class Walk:
    """The facts of every tensor, if `mask` is [batch, token] in this coding, or without one, each row's length.

    The nodes in `skipping` work on [batch, token, feature], and are taken to give any values at padded positions.
    `leaks` has the nodes through which those values may reach real positions. The `unfed` inputs keep their defaults.
    """

    def __init__(
        self,
        graph: ir.Graph,
        mask: ir.Value,
        coding: Coding | None,
        *,
        skipping: Collection[ir.Node] = (),
        unfed: Collection[ir.Value] = (),
    ) -> None:
        self.notes, self.leaks = Notes(), dict[ir.Node, Leak]()
        self._facts: dict[ir.Value, Facts] = {}
        self._skipping, self._opset = set(skipping), graph.opset_imports.get("", 13)
        named: dict[str, Length] = {}
        for value in graph.inputs:
            if (declared := value.shape) is None and value is mask:
                declared = ir.Shape([None, None] if coding else [None])
            if value not in unfed:
                self._facts[value] = Facts() if declared is None else self._input(value, declared, named)
        given = self.facts(mask)
        self._rows = None if (given.shape or ())[:1] == (1,) else Place(0)
        if coding is None:
            self._facts[mask] = replace(given, rows=self._rows, surplus=0, from_mask=True)
        else:
            bounds, padded = coding.padded | coding.real, {Place(1): coding.padded}
            given = replace(given, bounds=bounds, rows=self._rows, padded=padded, real=coding.real, from_mask=True)
            self._facts[mask] = given
        self._visit(graph)

    def facts(self, value: ir.Value) -> Facts:
        if value not in self._facts:
            self._facts[value] = Facts() if value.const_value is None else constant_facts(value.const_value)
        return self._facts[value]

    def _input(self, value: ir.Value, declared: ir.Shape, named: dict[str, Length]) -> Facts:
        """Axes of one name have one length."""
        shape: list[Length] = []
        for size in declared:
            name = "" if isinstance(size, int) else (size.value or "").strip("?")
            length = size if isinstance(size, int) and size >= 0 else self.notes.lengths.unknown(of_input=True)
            shape.append(named.setdefault(name, length) if name else length)
        return _new(value, shape)

    def _visit(self, graph: ir.Graph) -> list[Facts]:
        for node in graph:
            read = [self.facts(value) for value in read_by(node)]
            from_mask = any(facts.from_mask for facts in read) and not spec_of(node).reads_shape
            results, leak = self._apply(node, any(facts.skipped for facts in read))
            is_explained = node in self.notes.readings and self.notes.readings[node].is_masked
            for index, value in enumerate(node.outputs):
                facts = results[index] if index < len(results) else self._unknown(value)
                leak = max(leak, facts.leak)
                facts = replace(facts, from_mask=from_mask and not is_explained, leak=Leak.NONE)
                if node in self._skipping:
                    facts = Facts(facts.shape, origins=facts.origins, rows=self._rows, skipped=frozenset({Place(1)}))
                self._facts[value] = facts
            if leak:  # where the mask had a part, it may have been applied in a way that the rules do not know
                self.leaks[node] = min(leak, Leak.POSSIBLE) if from_mask else leak
        return [self.facts(value) for value in graph.outputs]

    def _apply(self, node: ir.Node, reads_skipped: bool) -> tuple[Sequence[Facts], Leak]:
        step = Step(node, [self.facts(value) if value else None for value in node.inputs], self.notes, self._opset)
        rule = {"If": self._if, "Loop": self._loop}.get(op_of(node)) or RULES.get(op_of(node))
        try:
            if rule is None:
                raise CannotFollow
            found = rule(step)
        except (CannotFollow, ValueError, IndexError, ZeroDivisionError):  # the last three, for ranks that do not fit
            return [], Leak.POSSIBLE if reads_skipped else Leak.NONE
        results = [found] if isinstance(found, Facts) else found
        ignored = any(facts and facts.skipped for index, facts in enumerate(step.inputs) if index not in step.taken)
        unexplained = reads_skipped and any(value.name for value in node.outputs[len(results) :])
        return results, Leak.POSSIBLE if ignored or unexplained else Leak.NONE

    def _unknown(self, value: ir.Value) -> Facts:
        shape = None if value.is_graph_output() else shape_of(value)
        if shape is None:
            return Facts()
        return _new(value, [self.notes.lengths.unknown() if size is None else size for size in shape])

    def _branch(self, body: ir.Graph) -> list[Facts]:
        """What a branch shows about lengths holds only while it runs."""
        solved = dict(self.notes.lengths.solved)
        results = self._visit(body)
        self.notes.lengths.solved = solved
        return results

    def _joined(self, options: Sequence[Facts]) -> Facts:
        shapes, lengths = [facts.shape for facts in options if facts.shape is not None], self.notes.lengths
        if len(shapes) < len(options) or len(set(map(len, shapes))) > 1:
            return either(options, None)
        columns = zip(*shapes, strict=True)
        return either(
            options, tuple(a if all(lengths.same(a, b) for b in c) else lengths.unknown() for a, *c in columns)
        )

    def _if(self, step: Step) -> list[Facts]:
        test = truth((step.inputs[0] or Facts()).bounds)
        names = {ONE: ["then_branch"], ZERO: ["else_branch"]}.get(test, ["then_branch", "else_branch"])
        branches = [self._branch(attribute(step.node, name)) for name in names]
        return branches[0] if len(branches) == 1 else [self._joined(options) for options in zip(*branches, strict=True)]

    def _loop(self, step: Step) -> list[Facts]:
        """Widen the facts of the carried values until another round changes nothing."""
        body = attribute(step.node, "body")
        carried = [step.operand(index) for index in range(2, len(step.inputs))]
        for _ in range(_LOOP_ROUNDS):
            self._facts |= zip(body.inputs, [Facts(()), Facts(()), *carried], strict=True)
            going_on, *results = self._branch(body)
            if going_on.skipped:
                break
            pairs = zip(carried, results, strict=False)
            widened = [replace(self._joined([a, b]), from_mask=a.from_mask or b.from_mask) for a, b in pairs]
            if widened == carried:
                return carried
            carried = widened
        raise CannotFollow


def _new(value: ir.Value, shape: Sequence[Length]) -> Facts:
    origins = frozenset((Place(axis), Origin(value, axis)) for axis, size in enumerate(shape) if size != 1)
    return Facts(tuple(shape), origins=origins)
