"""Quantizing a model as a user does, and questions about the file that comes out."""

import tempfile
from collections import Counter
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
from nets import open_session

import qtool
from qtool.analysis.execution.kernels import execution_of
from qtool.decisions import stored_decisions

FULL = 'extends = "full"\n'
# onnxruntime may move a Q or DQ across these, which changes no value.
_MOVERS = {
    "Reshape", "Transpose", "Squeeze", "Unsqueeze", "Slice", "MaxPool", "Identity", "Flatten", "Split", "Gather",
    "GatherElements", "Tile", "Expand", "DepthToSpace", "ReduceMax", "ReduceMin", "Resize", "Relu", "Clip",
}  # fmt: skip


def every_node(graph):
    for node in graph.node:
        yield node
        for found in node.attribute:
            if found.HasField("g"):
                yield from every_node(found.g)


def override(**keys):
    """An [[override]] table. `class_` stands for `class`."""
    lines = (f"{key.rstrip('_')} = {str(v).lower() if isinstance(v, bool) else repr(v)}\n" for key, v in keys.items())
    return "[[override]]\n" + "".join(lines)


def sqnr(wanted, got):
    wanted, got = (np.concatenate([np.ravel(part) for part in side]).astype(np.float64) for side in (wanted, got))
    differs = wanted != got  # equal infinities are no error
    noise = np.square(wanted[differs] - got[differs]).sum()
    return 10 * np.log10(np.square(wanted[np.isfinite(wanted)]).sum() / noise) if noise else np.inf


def kernels_by_node(model, optimized):
    """Each node's kernel, by its name or else by that of its first output."""
    kernels = execution_of(model, optimized).kernels
    return {node.name or node.outputs[0].name: kernel for node, kernel in kernels.items()}


def untimed():
    """No test looks at the speed-up, so none waits for it."""
    return mock.patch("qtool.runtime.session.TURN_SECONDS", 0.0)


def sessions_opened():
    """Counts the models that are loaded, which is most of what a search costs."""
    return mock.patch("onnxruntime.InferenceSession", wraps=onnxruntime.InferenceSession)


def open_exact(model):
    """A session that leaves a model's own Q and DQ pairs unfused, since their int8 kernels saturate on some CPUs."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.add_session_config_entry("session.disable_quant_qdq", "1")
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    return onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])


def quantized(net, *outputs, **options):
    return quantize_model(net.model(*outputs), net.feeds(12), net.feeds(4, seed=1), **options)


def quantize_model(model, calibration, evaluation, *, config="full", reference=None, **options):
    """`config` is a preset's name or a config's text. `reference` stands in for a model that cannot be run."""
    with tempfile.TemporaryDirectory() as name, untimed():
        folder = Path(name)
        source = model if isinstance(model, Path) else folder / "float.onnx"
        if source is not model:
            onnx.save(model, source)
        if "\n" in config:
            (folder / "config.toml").write_text(config)
            config = folder / "config.toml"
        options = {"data": calibration, "config": config, "threads": 1} | options
        summary = qtool.quantize(source, folder / "int8.onnx", **options)
        return Written(folder / "int8.onnx", summary, open_exact(reference or source), evaluation)


class Written:
    """A written model that passed the checker, and ran beside the float one on feeds that it had not seen."""

    def __init__(self, path, summary, original, feeds):
        self.summary, self.feeds, self.proto = summary, feeds, onnx.load(path)
        # onnxruntime keeps this operator of its own among the standard ones, where the checker does not find it.
        if all(node.op_type != "SimplifiedLayerNormalization" for node in self.proto.graph.node):
            onnx.checker.check_model(path, full_check=True)
        self.session = open_session(path, path.with_name("optimized.onnx"))
        self.optimized = onnx.load(path.with_name("optimized.onnx")).graph
        self.model = ir.serde.deserialize_model(self.proto)
        self.nodes = {node.name: node for node in self.model.graph.all_nodes()}
        self.decisions = stored_decisions(self.model.metadata_props, path).nodes
        self.kernels = kernels_by_node(self.model, self.optimized)
        self.written_ops = Counter(node.op_type for node in self.nodes.values())
        self.running_ops = Counter(node.op_type for node in every_node(self.optimized))
        names = [output.name for output in original.get_outputs()]
        self.wanted, self.got = (
            dict(zip(names, zip(*(session.run(names, feed) for feed in feeds), strict=True), strict=True))
            for session in (original, self.session)
        )
        for name in names:
            kinds = [[(array.dtype, array.shape) for array in side[name]] for side in (self.wanted, self.got)]
            assert kinds[0] == kinds[1], name

    @property
    def sqnr(self):
        """Of the worst output."""
        return min(sqnr(self.wanted[name], self.got[name]) for name in self.wanted)

    def kernel(self, name):
        return self.kernels[name].op

    def int8(self, *names):
        """Whether these nodes all run in 8 bits, as planned."""
        return all(self.decisions[name].int8 and self.kernels[name].int8 for name in names)

    def float(self, *names):
        return not any(self.decisions[name].int8 or self.kernels[name].int8 for name in names)

    def broken_promises(self):
        """The nodes that run otherwise than their decisions say."""
        broken = {}
        for name, decision in self.decisions.items():
            kernel = self.kernels.get(name)
            if kernel is None or not kernel.runs or kernel.int8 == decision.int8:
                continue
            moved = kernel.int8 and self.nodes[name].op_type in _MOVERS
            if not moved and not self._reads_codes(name):
                broken[name] = decision.reason, kernel.op
        return broken

    def _reads_codes(self, name):
        """Whether a node that was written on codes or behind DQs still runs with no DQ before it."""
        running = list(every_node(self.optimized))
        restored = {node.output[0] for node in running if node.op_type == "DequantizeLinear"}
        return self.decisions[name].int8 and any(n.name == name and restored.isdisjoint(n.input) for n in running)

    def params_before(self, name, position=0):
        """The scale and zero point on which a node reads an input, or None if it reads plain floats."""
        node = self.nodes[name].inputs[position].producer()
        if self._is_conversion(node, "DequantizeLinear", "QuantizeLinear"):
            return self._params(node)
        return self.params_after(node.name) if node and self.decisions[name].int8 and self.int8(node.name) else None

    def params_after(self, name):
        """The scale and zero point of a node's output, or None if nothing quantizes it."""
        for reader in self.nodes[name].successors():
            if self._is_conversion(reader, "DequantizeLinear", "QuantizeLinear"):
                return self._params(reader)
        on_codes = (r for r in self.nodes[name].successors() if r.name in self.decisions and self.int8(name, r.name))
        return next((self.params_after(reader.name) for reader in on_codes), None)

    def initializers(self, dtype, least_size=2):
        """The arrays of one type in the file. Zero points are left out."""
        arrays = (value.const_value.numpy() for value in self.model.graph.initializers.values())
        return [array for array in arrays if array.dtype == dtype and array.size >= least_size and array.any()]

    @staticmethod
    def _is_conversion(node, *ops):
        return node is not None and node.op_type in ops

    @staticmethod
    def _params(node):
        return tuple(value.const_value.numpy().item() for value in node.inputs[1:])
