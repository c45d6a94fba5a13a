"""Gives a model the form that later stages rely on: no functions, unique names, and constants as initializers."""

import re
from collections.abc import Collection

import onnx_ir as ir
from onnx_ir.passes import common as passes

from qtool.graph.edit import Editor, Names, prune_all
from qtool.graph.modules import classes_of, inherit_shared_classes, record_classes
from qtool.graph.query import defined_in, name_of, op_of, top_graphs
from qtool.passes.standard.default_inputs import freeze_weights, shield_defaults

_CALL = "qtool.call:"


def normalize(model: ir.Model, fed: Collection[str] = ()) -> list[str]:
    """Normalize a sorted model in place. Return the names of the weights that can no longer be fed as inputs."""
    if "ai.onnx" in model.opset_imports:
        model.opset_imports[""] = model.opset_imports.pop("ai.onnx")
    _inline_functions(model)
    frozen = freeze_weights(model, fed)
    tidy(model)
    shield_defaults(model)
    model.opset_imports.setdefault("", 13)
    model.ir_version = max(model.ir_version, 4)  # before 4, every initializer is an input too
    return frozen


def tidy(model: ir.Model) -> None:
    _make_names_unique(model)
    _gather_constants(model)
    prune_all(model)


def _inline_functions(model: ir.Model) -> None:
    """Inline, and record the calls that each node came through. The inliner copies a call's metadata to its nodes."""
    for graph in top_graphs(model):
        for node in graph.all_nodes():
            if node.op_identifier() in model.functions:
                module_class = re.sub(r"\.\d+$", "", op_of(node))
                node.metadata_props[_CALL + module_class] = node.name or node.op_type
    if model.functions:
        passes.InlinePass()(model)
    model.functions.clear()
    for node in model.graph.all_nodes():
        calls = {key: node.metadata_props.pop(key) for key in list(node.metadata_props) if key.startswith(_CALL)}
        record_classes(node, [key.removeprefix(_CALL) for key in calls])
        if calls and not name_of(node).startswith("/"):
            node.name = "/".join(["", *(call.strip("/") for call in calls.values()), node.name or node.op_type])
    if any(map(classes_of, model.graph.all_nodes())):
        for node in model.graph.all_nodes():
            inherit_shared_classes(node)
    passes.RemoveUnusedOpsetsPass()(model)


def _make_names_unique(model: ir.Model) -> None:
    """Make names unique across subgraphs too, because statistics and decisions are kept by name."""
    values, nodes = Names(), Names()
    interface = dict.fromkeys([*model.graph.inputs, *model.graph.outputs])
    inner = (value for graph in model.graphs() for value in (*graph.initializers.values(), *defined_in(graph)))
    for value in dict.fromkeys([*interface, *inner]):
        if value.name or value.uses():
            value.name = values.claim(value.name or "value")
    for node in sorted(model.graph.all_nodes(), key=lambda node: not node.name):
        node.name = nodes.claim(node.name or node.op_type)


def _gather_constants(model: ir.Model) -> None:
    """Make every constant an initializer of the main graph."""
    editor = Editor(model)
    for node in model.graph.all_nodes():
        if op_of(node) == "Constant" and (tensor := ir.convenience.get_const_tensor(node.outputs[0])) is not None:
            replace_with_constant(editor, node.outputs[0], tensor)
    passes.LiftSubgraphInitializersToMainGraphPass()(model)


def replace_with_constant(editor: Editor, value: ir.Value, tensor: ir.TensorProtocol) -> None:
    """Replace a computed value with an initializer. A graph output needs a node, so it gets an Identity."""
    node = value.producer()
    new = editor.constant(tensor, f"{value.name}_constant")
    if value.is_graph_output() and node is not None:
        new = editor.at(node).op("Identity", [new], f"{value.name}_copy")
    editor.replace(value, new)
