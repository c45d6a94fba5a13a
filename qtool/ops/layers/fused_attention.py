"""onnxruntime's attention operators that hold the projections to Q, K and V. They are counted, and not quantized."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import ClassVar

import onnx_ir as ir

from qtool.graph.query import input_at
from qtool.ops.layer import LayerKind
from qtool.ops.sizes import Sizes
from qtool.ops.spec import RUNTIME_DOMAIN, OpSpec


class FusedAttention(LayerKind):
    name = "attention"
    operators: ClassVar[Mapping[str, OpSpec]] = {
        f"{RUNTIME_DOMAIN}.Attention": OpSpec(layer=name),
        f"{RUNTIME_DOMAIN}.QAttention": OpSpec(layer=name),
    }

    def multiply_adds(self, node: ir.Node, spec: OpSpec, sizes: Sizes) -> float:
        tokens = sizes.elements(node.inputs[0]) / max(sizes.shape(node.inputs[0])[-1], 1)
        return tokens * math.prod(sizes.shape(input_at(node, spec.weight)))


KIND = FusedAttention()
