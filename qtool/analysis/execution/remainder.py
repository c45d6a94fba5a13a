"""Finds the operators that hold the work and the weights that stay in float, and says why."""

from collections import Counter
from collections.abc import Iterator, Mapping

import onnx_ir as ir

from qtool.analysis.execution.runs import Execution
from qtool.analysis.report import FloatHolder, grouped
from qtool.analysis.wording import percent
from qtool.graph.query import name_of

_LARGE_SHARE = 20.0  # percent of the work, or of the weights
_FEW_BYTES = 100_000  # in a model this small, biases and scales alone are a large share
_NOTABLE_SHARE = 1.0


def stored_tensors(execution: Execution) -> dict[ir.Node, list[ir.TensorProtocol]]:
    """Return each node's stored tensors. A tensor counts once, for the first node that uses it on an activation."""
    constants, seen = execution.constants, set[ir.Value]()

    def stored(node: ir.Node) -> Iterator[ir.TensorProtocol]:
        pending = list(node.inputs)
        while pending:
            if (value := pending.pop()) is not None and value not in seen:
                seen.add(value)
                if value.const_value is not None and value.const_value.dtype != ir.DataType.STRING:
                    yield value.const_value
                elif (maker := value.producer()) is not None and maker in constants:
                    pending += maker.inputs

    return {node: list(stored(node)) for node in execution.kernels if node not in constants}


def float_remainder(
    execution: Execution, work: Mapping[ir.Node, float], reasons: Mapping[str, str]
) -> tuple[FloatHolder, ...]:
    """Return the operators that hold a notable share in float, the largest first. `reasons` go by node name."""
    stored = stored_tensors(execution)
    sizes = {node: sum(tensor.nbytes for tensor in tensors) for node, tensors in stored.items()}
    all_work, all_bytes = sum(work.values()) or 1, sum(sizes.values()) or 1
    float_work = Counter({node: amount for node, amount in work.items() if not execution.kernels[node].int8})
    float_bytes = Counter({node: size for node, size in sizes.items() if size and _are_float(stored[node])})

    def shares(nodes: list[ir.Node]) -> tuple[float, float]:
        amount, size = sum(float_work[node] for node in nodes), sum(float_bytes[node] for node in nodes)
        return 100 * (amount / all_work), 100 * (size / all_bytes)

    holders = []
    for op, nodes in grouped((node for node in stored if any(shares([node]))), lambda node: node.op_type).items():
        by_reason = grouped(nodes, lambda node: reasons.get(name_of(node), ""))
        reason, alike = max(by_reason.items(), key=lambda item: sum(shares(item[1])))
        size = sum(float_bytes[node] for node in nodes)
        holders.append(FloatHolder(op, len(nodes), *shares(nodes), size, reason, len(alike)))
    holders.sort(key=_largest_share, reverse=True)
    return tuple(found for found in holders if _largest_share(found) >= _NOTABLE_SHARE)


def _are_float(tensors: list[ir.TensorProtocol]) -> bool:
    # The float tensors beside larger integer ones are their scales, or a bias.
    return max(tensors, key=lambda tensor: tensor.size).dtype.is_floating_point()


def _largest_share(holder: FloatHolder) -> float:
    return max(holder.work_percent, holder.weight_percent)


def remainder_sentences(holders: tuple[FloatHolder, ...]) -> list[str]:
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
            some = f"; for {found.nodes_with_reason} of them" * (0 < found.nodes_with_reason < found.nodes)
            why = f"{some}: {found.reason.rstrip('.')}" if found.reason else ""
            verb = "keeps" if found.nodes == 1 else "keep"
            sentences.append(f"{found.nodes:,} {found.op} {verb} {' and '.join(parts)} in float{why}")
    return sentences[:3]
