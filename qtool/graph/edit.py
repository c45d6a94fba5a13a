"""Adding and replacing nodes, with names that clash with nothing."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from qtool.graph.modules import record_former_names
from qtool.graph.query import T, defined_in, is_read, name_of, nodes_under, operand, opset_of, sole_reader

_AXES_AS_INPUT = 18  # the opset at which the axes of reductions moved from an attribute to an input; a sum's did at 13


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
        self.changed = False  # whether any edit was made
        graphs = list(model.graphs())
        self.values = Names(name_of(v) for g in graphs for v in (*defined_in(g), *g.initializers.values()))
        self.nodes = Names(name_of(node) for graph in graphs for node in graph)
        self._anchor: ir.Node | None = None
        self._follows = False
        self._made: dict[Hashable, Any] = {}

    def at(self, node: ir.Node) -> Editor:
        self._anchor, self._follows = node, False
        return self

    def after(self, node: ir.Node) -> Editor:
        """Put the next nodes after this one, in the order in which they are made."""
        self._anchor, self._follows = node, True
        return self

    def once(self, key: Hashable, make: Callable[[], T]) -> T:
        """Return what `make` adds to the model, and the same again for every later call with this key."""
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]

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
        self.changed = True
        if domain:
            self.model.opset_imports.setdefault(domain, 1)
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

    def builder(self, name: str, *, numbered: bool = False) -> Callable[..., ir.Value]:
        """Return `op(kind, *inputs, **attributes)`, whose nodes get `name` and their kind, or only a number."""

        def op(kind: str, *inputs: ir.Value | float, **attributes: Any) -> ir.Value:
            values = [x if isinstance(x, ir.Value) else self.constant(np.float32(x), "number") for x in inputs]
            return self.op(kind, values, name if numbered else f"{name}_{kind.rpartition('.')[2]}", **attributes)

        return op

    def reduce(self, op: str, x: ir.Value, axis: int, name: str) -> ir.Value:
        """Add a reduction over one axis, in the form that the model's opset takes."""
        if op == "ReduceSum" or opset_of(self.model) >= _AXES_AS_INPUT:
            return self.op(op, [x, self.integers(axis)], name)
        return self.op(op, [x], name, axes=[axis])

    def take_over(self, old: ir.Value, new: ir.Value) -> None:
        """Redirect every use of `old` to the newly made value `new`, which gets its name."""
        name, old.name = name_of(old), self.values.claim(f"{old.name}_replaced")
        new.name = name
        if new.const_value is None:
            new.type, new.shape = old.type, old.shape
        old.replace_all_uses_with(new, replace_graph_outputs=True)
        self.changed = True

    def replace(self, old: ir.Value, new: ir.Value, heir: ir.Value | None = None) -> None:
        """Do as `take_over`, and remove the nodes that only served to compute `old`.

        The node that computes `heir` takes the name of the node given to `at`, so that users' patterns still find it.
        """
        self.take_over(old, new)
        removed = prune(old)
        if replacement := new.producer():
            record_former_names(replacement, removed)
        if heir and self._anchor:
            inherit_name(heir, name_of(self._anchor))

    def replace_node(self, node: ir.Node, result: ir.Value, heir: ir.Value | None = None) -> None:
        """Replace the node's output with `result`. The node that computes `heir`, or else `result`, takes its name."""
        self.at(node).replace(node.outputs[0], result, heir or result)

    def replace_output(self, old: ir.Value, new: ir.Value, old_name: str) -> None:
        """Let `new` be the graph's output in place of `old`, which keeps its readers and is renamed."""
        assert old.graph is not None
        name, old.name, outputs = old.name, self.values.claim(old_name), old.graph.outputs
        new.name, new.type, new.shape, new.doc_string = name, old.type, old.shape, old.doc_string
        new.metadata_props.update(old.metadata_props)
        while old in outputs:
            outputs[outputs.index(old)] = new

    def merge(self, copy: ir.Value, original: ir.Value) -> None:
        """Let the readers of `copy` read the equal value `original`, and remove what only served the copy."""
        copy.replace_all_uses_with(original)
        prune(copy)
        self.changed = True

    def set_input(self, node: ir.Node, index: int, value: ir.Value | None) -> None:
        if index >= len(node.inputs):
            node.resize_inputs(index + 1)
        old = node.inputs[index]
        node.replace_input_with(index, value)
        prune(old)
        self.changed = True

    def set_attributes(self, node: ir.Node, **attributes: Any) -> None:
        """Set the node's attributes, and remove those given as None."""
        for name, content in attributes.items():
            if content is None:
                node.attributes.pop(name, None)
            else:
                node.attributes[name] = ir.convenience.convert_attribute(name, content)
        self.changed = True

    def bypass(self, node: ir.Node, source: ir.Value) -> None:
        """Remove a node whose output equals `source`, unless a graph output needs it for its name."""
        output = node.outputs[0]
        if not output.is_graph_output():
            self.merge(output, source)
        elif source.producer() and sole_reader(source) and len(source.uses()) == 1:
            self.replace(output, source)


def inherit_name(replacement: ir.Value, name: str) -> None:
    """Give the node that computes a value the name of the removed one that it stands for."""
    if node := replacement.producer():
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
            for reader in (node, *nodes_under(node)):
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
    return is_read(value) or value.is_graph_input()
