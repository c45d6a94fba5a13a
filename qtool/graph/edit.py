"""Adding and replacing nodes, with names that clash with nothing."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from qtool.graph.modules import record_former_names
from qtool.graph.query import bodies, defined_in, name_of, operand


class Names:
    """Hands out names that are not taken yet, by adding a number where needed."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._taken = set(taken)
        self._suffixes: Counter[str] = Counter()

    def claim(self, wanted: str) -> str:
        name = wanted
        while name in self._taken:
            self._suffixes[wanted] += 1
            name = f"{wanted}_{self._suffixes[wanted]}"
        self._taken.add(name)
        return name


class Editor:
    """Edits a model in place. New nodes go before the node given to `at`; constants go to the main graph."""

    def __init__(self, model: ir.Model) -> None:
        self.model = model
        graphs = list(model.graphs())
        self.values = Names(name_of(v) for g in graphs for v in (*defined_in(g), *g.initializers.values()))
        self.nodes = Names(name_of(node) for graph in graphs for node in graph)
        self._anchor: ir.Node | None = None
        self._follows = False

    def at(self, node: ir.Node) -> Editor:
        self._anchor, self._follows = node, False
        return self

    def after(self, node: ir.Node) -> Editor:
        """Put the next nodes after this one, in the order in which they are made."""
        self._anchor, self._follows = node, True
        return self

    def constant(self, content: np.ndarray | np.generic | ir.TensorProtocol, name: str) -> ir.Value:
        tensor = ir.Tensor(np.asarray(content, order="C")) if isinstance(content, np.ndarray | np.generic) else content
        shape = ir.Shape(tensor.shape.numpy())
        value = ir.Value(
            name=self.values.claim(name), type=ir.TensorType(tensor.dtype), shape=shape, const_value=tensor
        )
        self.model.graph.register_initializer(value)
        return value

    def integers(self, *numbers: int) -> ir.Value:
        return self.constant(np.array(numbers, np.int64), "integers")

    def node(
        self, op: str, inputs: Sequence[ir.Value | None], name: str, outputs: int = 1, **attributes: Any
    ) -> ir.Node:
        """Insert and return a new node, which belongs to the same module as the node given to `at` or `after`."""
        anchor = self._anchor
        if anchor is None or anchor.graph is None:
            raise LookupError("new nodes need an anchor in a graph")
        domain, _, op_type = op.rpartition(".")
        node = ir.node(op_type, inputs, attributes, domain=domain, num_outputs=outputs, name=self.nodes.claim(name))
        node.meta.update(anchor.meta)
        for output in node.outputs:
            output.name = self.values.claim(name)
        if self._follows:
            anchor.graph.insert_after(anchor, node)
            self._anchor = node
        else:
            anchor.graph.insert_before(anchor, node)
        return node

    def op(self, op: str, inputs: Sequence[ir.Value | None], name: str, **attributes: Any) -> ir.Value:
        return self.node(op, inputs, name, **attributes).outputs[0]

    def take_over(self, old: ir.Value, new: ir.Value) -> None:
        """Redirect every use of `old` to the newly made value `new`, which gets its name."""
        name, old.name = name_of(old), self.values.claim(f"{old.name}_replaced")
        new.name = name
        if new.const_value is None:
            new.type, new.shape = old.type, old.shape
        old.replace_all_uses_with(new, replace_graph_outputs=True)

    def replace(self, old: ir.Value, new: ir.Value) -> None:
        """Do as `take_over`, and remove the nodes that only served to compute `old`."""
        self.take_over(old, new)
        removed = prune(old)
        if replacement := new.producer():
            record_former_names(replacement, removed)

    def set_input(self, node: ir.Node, index: int, value: ir.Value | None) -> None:
        if index >= len(node.inputs):
            node.resize_inputs(index + 1)
        old = node.inputs[index]
        node.replace_input_with(index, value)
        prune(old)

    def bypass(self, node: ir.Node, source: ir.Value) -> bool:
        """Remove a node whose output equals `source`. Return False if a graph output needs it for its name."""
        output = node.outputs[0]
        if not output.is_graph_output():
            output.replace_all_uses_with(source)
            prune(output)
            return True
        if (
            source.producer()
            and source.graph is node.graph
            and len(source.uses()) == 1
            and not source.is_graph_output()
        ):
            self.replace(output, source)
            return True
        return False


def inherit_name(replacement: ir.Value | ir.Node, name: str) -> None:
    """Give a new node the name of the removed one that it stands for, so that users' patterns still find it."""
    node = replacement.producer() if isinstance(replacement, ir.Value) else replacement
    if node is not None:
        node.name = name


def prune(value: ir.Value | None) -> list[ir.Node]:
    """Remove a value that nothing reads, and whatever only served to compute it. Return the removed nodes."""
    pending, removed = [value], []
    while pending:
        value = pending.pop()
        if value is None or _is_needed(value):
            continue
        node = value.producer()
        if value.is_initializer() and value.graph is not None:
            value.graph.initializers.pop(name_of(value))
        elif node is not None and node.graph is not None and not any(map(_is_needed, node.outputs)):
            for reader in (node, *(inner for body in bodies(node) for inner in body.all_nodes())):
                for index in (i for i, read in enumerate(reader.inputs) if read is not None):
                    pending.append(operand(reader, index))
                    reader.replace_input_with(index, None)
            node.graph.remove(node)
            removed.append(node)
    return removed


def prune_all(model: ir.Model) -> None:
    for graph in list(model.graphs()):
        for value in (*defined_in(graph), *graph.initializers.values()):
            prune(value)


def _is_needed(value: ir.Value) -> bool:
    return value.is_graph_output() or value.is_graph_input() or bool(value.uses())
