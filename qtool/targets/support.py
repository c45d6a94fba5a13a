"""What a profile says about the nodes of any model: which its runtime refuses, and what must be written out for it."""

from collections.abc import Iterator
from fnmatch import fnmatchcase

import onnx_ir as ir

from qtool.config.schema import Profile
from qtool.graph.edit import Editor
from qtool.graph.query import op_of


def is_missing(op: str, profile: Profile) -> bool:
    """Return whether the runtime lacks the operator. The last glob that matches decides, and "!" makes an exception."""
    matching = [glob for glob in profile.missing_operators if fnmatchcase(op, glob.removeprefix("!"))]
    return bool(matching) and not matching[-1].startswith("!")


def missing_nodes(model: ir.Model, profile: Profile) -> Iterator[ir.Node]:
    return (node for node in model.graph.all_nodes() if is_missing(op_of(node), profile))


def unstated_attributes(node: ir.Node, profile: Profile) -> dict[str, int | float | str]:
    """Return the attributes that the node leaves to their defaults, and that the runtime wants written out."""
    wanted = profile.stated_attributes.get(op_of(node), {})
    return {name: default for name, default in wanted.items() if name not in node.attributes}


def state_attributes(model: ir.Model, profile: Profile) -> None:
    for node in model.graph.all_nodes():
        if unstated := unstated_attributes(node, profile):
            Editor(model).set_attributes(node, **unstated)
