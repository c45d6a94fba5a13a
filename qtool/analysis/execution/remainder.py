"""Finds the operators that hold the work and the weights that stay in float, and says why."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping

import onnx_ir as ir

from qtool.analysis.execution.kernels import constant_nodes, label_of
from qtool.analysis.execution.runs import Kernel
from qtool.analysis.report import FloatHolder
from qtool.analysis.wording import percent

_LARGE_SHARE = 20.0  # percent of the work, or of the weights
_FEW_BYTES = 100_000  # in a model this small, biases and scales alone are a large share
_NOTABLE_SHARE = 1.0


def stored_tensors(model: ir.Model) -> dict[ir.Node, list[ir.TensorProtocol]]:
    """Return each node's stored tensors. A tensor counts once, for the first node that uses it on an activation."""
    constants, seen = constant_nodes(model), set[ir.Value]()

    def stored(node: ir.Node) -> Iterator[ir.TensorProtocol]:
        pending = list(node.inputs)
        while pending:
            if (value := pending.pop()) is not None and value not in seen:
                seen.add(value)
                if value.const_value is not None and value.const_value.dtype != ir.DataType.STRING:
                    yield value.const_value
                elif (maker := value.producer()) is not None and maker in constants:
                    pending += maker.inputs

    return {node: list(stored(node)) for node in model.graph.all_nodes() if node not in constants}


def float_remainder(
    model: ir.Model, work: Mapping[str, float], kernels: Mapping[str, Kernel], reasons: Mapping[str, str]
) -> tuple[FloatHolder, ...]:
    """Return the operators that hold a notable share in float, the largest first. The mappings go by node name."""
    members: dict[str, list[tuple[float, int, str]]] = defaultdict(list)
    all_work = all_bytes = 0.0
    for node, tensors in stored_tensors(model).items():
        name, size = label_of(node), sum(tensor.nbytes for tensor in tensors)
        amount = work.get(name, 0.0) if kernels[name].runs else 0.0
        all_work, all_bytes = all_work + amount, all_bytes + size
        # The float tensors beside larger integer ones are their scales, or a bias.
        is_float = bool(tensors) and max(tensors, key=lambda tensor: tensor.size).dtype.is_floating_point()
        if any(held := (amount * (not kernels[name].int8), size * is_float)):
            members[node.op_type].append((*held, reasons.get(name, "")))

    def holder(op: str, held: list[tuple[float, int, str]]) -> FloatHolder:
        by_reason: dict[str, float] = defaultdict(float)
        for amount, size, reason in held:
            by_reason[reason] += amount / (all_work or 1) + size / (all_bytes or 1)
        amount, size = sum(item[0] for item in held), sum(item[1] for item in held)
        shares = 100 * (amount / (all_work or 1)), 100 * (size / (all_bytes or 1))
        return FloatHolder(op, len(held), *shares, size, max(by_reason, key=by_reason.__getitem__))

    holders = sorted((holder(op, held) for op, held in members.items()), key=_largest_share, reverse=True)
    return tuple(found for found in holders if _largest_share(found) >= _NOTABLE_SHARE)


def _largest_share(holder: FloatHolder) -> float:
    return max(holder.work_percent, holder.weight_percent)


def remainder_sentences(holders: tuple[FloatHolder, ...], most: int = 3) -> list[str]:
    """Return a sentence for each of the largest holders if much stays in float, and otherwise none."""
    weights = sum(found.weight_percent for found in holders if found.weight_bytes >= _FEW_BYTES)
    if max(sum(found.work_percent for found in holders), weights) < _LARGE_SHARE:
        return []
    sentences = []
    for found in holders:
        parts = [f"{percent(found.work_percent, 100)} of the work"] * (found.work_percent >= _NOTABLE_SHARE)
        if found.weight_percent >= _NOTABLE_SHARE and found.weight_bytes >= _FEW_BYTES:
            parts.append(f"{percent(found.weight_percent, 100)} of the weights")
        if parts:
            why = f": {found.reason.rstrip('.')}" if found.reason else ""
            verb = "keeps" if found.nodes == 1 else "keep"
            sentences.append(f"{found.nodes:,} {found.op} {verb} {' and '.join(parts)} in float{why}")
    return sentences[:most]
