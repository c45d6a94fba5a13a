"""What a format is, and the plan of one node."""

from __future__ import annotations

from collections.abc import Mapping
from typing import ClassVar, NamedTuple

import numpy as np
import onnx_ir as ir

from qtool.config.schema import Choice, Rule
from qtool.formats.parameters import LayerParameters, QuantizedWeight
from qtool.formats.writer import GraphWriter
from qtool.numerics.layouts import Layout
from qtool.numerics.weights import MAX_CODE, round_gptq, round_nearest, row_scales
from qtool.ops.layer import Layer
from qtool.ops.spec import OpSpec
from qtool.ops.table import spec_of_kernel


class Format:
    """One way to hold and run a node."""

    rounds: ClassVar[bool] = True  # the node or its weights are in fewer bits than float
    bits: ClassVar[float] = 8  # that a weight takes in the file
    int8: ClassVar[bool] = True  # the node works on integers
    own_kernel: ClassVar[bool] = True  # it has an integer kernel of its own, which the speed model prices
    approximates: ClassVar[bool] = False  # it has no weights, and rounds its float inputs itself
    quantizes_input: ClassVar[bool] = False  # it reads floats, and finds their range at run time
    shares_range: ClassVar[bool] = False  # such a range spans all samples of a batch
    fused: ClassVar[bool] = False  # it runs on the kernels that the rule table names
    kernel_names: ClassVar[tuple[str, ...]] = ()  # otherwise its kernels, if they are not the node's own operator

    def kernels(self, rule: Rule, op_type: str) -> tuple[str, ...]:
        """Return the kernels that may run the node, the likeliest first."""
        return (rule.kernels if self.fused else self.kernel_names) or (op_type,)

    def write(self, writer: GraphWriter, node: ir.Node, planned: NodePlan) -> None:
        """Edit the node into this format."""


class LayerFormat(Format):
    """A format for a node with weights. Unless it says otherwise, those become int8 with a scale per row."""

    name: ClassVar[str]  # as `format` in a config
    description: ClassVar[str] = ""  # ends the reason that a layer is given
    is_default: ClassVar[bool] = False  # a layer that it suits gets it, unless a choice asks for another
    observes: ClassVar[bool] = False  # it needs a calibrated range for its input
    smooths: ClassVar[bool] = False  # its input can be smoothed
    ranges_by_row: ClassVar[bool] = False  # no row of its input shares a range with another
    # The block in which its input is rotated, and the most noise that this may leave to be worth its time.
    rotation: ClassVar[tuple[int, float]] = 32, 0.4
    smoothing: ClassVar[float | None] = None  # the strength that suits it, if not that which suits int8
    pairs: ClassVar[bool] = True  # its kernel can saturate on pairs of weights
    largest_code: ClassVar[int] = MAX_CODE
    zero_point: ClassVar[int] = 0
    # The formats that a layer may get if it is too noisy in this one, with about the share of noise that each leaves.
    next_rungs: ClassVar[Mapping[str, float]] = {}
    needs_release: ClassVar[str] = ""  # of onnxruntime, if the oldest that qtool supports cannot run it

    def suits(self, layer: Layer, spec: OpSpec, rule: Rule) -> bool:
        """Return whether this format can run the layer at all."""
        return False

    def is_chosen(self, choice: Choice) -> bool:
        """Return whether a choice that names no format asks for this one."""
        return self.is_default

    def rounding(self, layout: Layout) -> bool | str:
        """Return what layers must agree on to share codes: for int8 whether pairs are limited, or else a name."""
        return layout.paired and self.pairs

    def quantize(
        self, rows: np.ndarray, layout: Layout, moments: list[np.ndarray] | None, least_scales: np.ndarray | float
    ) -> QuantizedWeight:
        """Round the rows to codes: by GPTQ if the `moments` of the layer's inputs are given, or else to nearest."""
        paired, largest = layout.paired and self.pairs, self.largest_code
        scales = np.maximum(row_scales(rows, paired=paired, largest=largest), least_scales)
        if moments is None:
            codes = round_nearest(rows, scales)
        else:
            codes = round_gptq(rows, scales, moments, paired=paired, largest=largest)
        return QuantizedWeight(layout.weight(codes), scales, zero_point=self.zero_point)

    def restore(self, weight: QuantizedWeight, layout: Layout, rows: slice) -> np.ndarray:
        """Return the float values that the codes of these rows stand for."""
        return layout.rows(weight.codes)[rows] * weight.scales[rows, None]

    def write(self, writer: GraphWriter, node: ir.Node, planned: NodePlan) -> None:
        assert planned.layer
        self.write_layer(writer, node, planned.layer, writer.parameters.layers[node.name or ""])
        if self.observes:
            writer.quantize_outputs(node, planned.writes)

    def write_layer(self, writer: GraphWriter, node: ir.Node, layer: Layer, parameters: LayerParameters) -> None:
        raise NotImplementedError


class NodePlan(NamedTuple):
    format: Format
    rule: str
    reason: str
    kernels: tuple[str, ...]
    choice: Choice
    family: str = ""
    layer: Layer | None = None
    reads: tuple[int, ...] = ()  # positions of the activations that it takes in 8 bits
    constants: tuple[int, ...] = ()  # positions of the constants that it takes in 8 bits
    writes: tuple[str, ...] = ()  # outputs that exist only in 8 bits
    joins: bool = False  # whether its constants become part of its output, and so take its range

    @property
    def int8(self) -> bool:
        return self.format.int8

    @property
    def weight_format(self) -> LayerFormat | None:
        """Return the format, if the node is a layer whose weights it rounds."""
        return self.format if isinstance(self.format, LayerFormat) else None

    @property
    def saves_only_space(self) -> bool:
        return self.weight_format is not None and not self.format.own_kernel

    @property
    def adds_noise(self) -> bool:
        """Return whether the node rounds anything, as opposed to moving codes about."""
        computes = bool(self.reads) and (self.kernels[0].startswith("Q") or bool(spec_of_kernel(self.kernels[0]).layer))
        return self.format.rounds and (self.layer is not None or computes or self.format.approximates)
