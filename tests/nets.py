"""A tiny builder of float models, with random feeds for them."""

import contextlib
import itertools
import math

import numpy as np
import onnx
import onnxruntime as ort
from onnx import helper, numpy_helper

WIDTH = 16
IMAGE = (2, WIDTH, 6, 6)
TOKENS = (6, 5, WIDTH)
ROWS = (32, WIDTH)


def floats(values):
    return np.asarray(values, np.float32)


def declare(name, dtype=np.float32, shape=None):
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)


def open_session(model, optimized=None):
    """A session with the options that users get, but for the thread count."""
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    if optimized:
        options.optimized_model_filepath = str(optimized)
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    return ort.InferenceSession(source, options, providers=["CPUExecutionProvider"])


class Net:
    """`net.Relu(x, name="act")` adds a node and returns its output's name, which is the node's with "_out".

    An input may be a tensor's name, None for an absent one, a float, a list of int64, or an array.
    """

    def __init__(self, seed=0, opset=19):
        self.rng, self.opset = np.random.default_rng(seed), opset
        self.nodes, self.constants, self.functions, self.inputs = [], [], [], []
        self._draws, self._numbers, self._classes = {}, itertools.count(), []

    def __getattr__(self, op):
        if not op[0].isupper():
            raise AttributeError(op)
        return lambda *inputs, **options: self.node(op, *inputs, **options)

    def input(self, shape=IMAGE, name="x", *, spread=1.0, dtype=np.float32, draw=None):
        """An axis given by name changes its size from feed to feed. `draw(rng, index)` replaces the Gaussian."""

        def gaussian(rng, index):
            sizes = [2 + index % 3 if isinstance(size, str) else size for size in shape]
            return spread * rng.standard_normal(sizes)

        self.inputs.append(declare(name, dtype, shape))
        self._draws[name] = draw or gaussian, dtype
        return name

    def flag(self, name="flag", draw=lambda rng, index: index % 2):
        return self.input((), name, dtype=bool, draw=draw)

    def feeds(self, count, seed=0):
        rng = np.random.default_rng(seed)
        draws = self._draws.items()
        return [{name: np.asarray(draw(rng, i), dtype) for name, (draw, dtype) in draws} for i in range(count)]

    def random(self, *shape, spread=1.0):
        return floats(spread * self.rng.standard_normal(shape))

    def constant(self, value, name=None):
        array = floats(value) if isinstance(value, float) else np.asarray(value)
        self.constants.append(numpy_helper.from_array(array, name or f"constant{next(self._numbers)}"))
        return self.constants[-1].name

    def node(self, op, *inputs, name=None, outputs=1, **attributes):
        name = name or f"{op}{next(self._numbers)}"
        names = [x if isinstance(x, str) else "" if x is None else self.constant(x) for x in inputs]
        written = [f"{name}_out{index or ''}" for index in range(outputs)] if isinstance(outputs, int) else outputs
        self.nodes.append(helper.make_node(op, names, written, name, **attributes))
        if self._classes:
            hierarchy = repr(["models.Net", *self._classes, f"aten.{op.lower()}.default"])
            self.nodes[-1].metadata_props.add(key="pkg.torch.onnx.class_hierarchy", value=hierarchy)
        return written[0] if len(written) == 1 else written

    def kernel(self, fan_in=WIDTH, fan_out=WIDTH, size=3):
        return self.random(fan_out, fan_in, size, size, spread=1 / math.sqrt(fan_in * size * size))

    def matrix(self, fan_in=WIDTH, fan_out=WIDTH):
        return self.random(fan_in, fan_out, spread=1 / math.sqrt(fan_in))

    def conv(self, x, name=None, fan_in=WIDTH, fan_out=WIDTH):
        return self.Conv(x, self.kernel(fan_in, fan_out), self.random(fan_out, spread=0.2), pads=[1] * 4, name=name)

    def linear(self, x, name=None, fan_in=WIDTH, fan_out=WIDTH):
        product = self.MatMul(x, self.matrix(fan_in, fan_out), name=name)
        return self.Add(product, self.random(fan_out, spread=0.2), name=name and f"{name}_bias")

    @contextlib.contextmanager
    def module(self, class_name):
        """Nodes made inside record the class, as those of PyTorch's dynamo exporter do."""
        self._classes.append(class_name)
        yield
        self._classes.pop()

    def _apart(self, build, parameters):
        outer, self.nodes = self.nodes, []
        results = build(*parameters)
        inner, self.nodes = self.nodes, outer
        return inner, [results] if isinstance(results, str) else list(results)

    def body(self, build, *inputs):
        """A subgraph of what `build` adds. Its constants stay in the main graph."""
        nodes, results = self._apart(build, [value.name for value in inputs])
        outputs = [onnx.ValueInfoProto(name=name) for name in results]
        return helper.make_graph(nodes, f"body{next(self._numbers)}", inputs, outputs)

    def branch(self, condition, then, otherwise, name=None):
        return self.If(condition, then_branch=self.body(then), else_branch=self.body(otherwise), name=name)

    def repeat(self, times, x, step):
        """A Loop that applies `step` to its own result."""
        n = next(self._numbers)
        inputs = declare(f"step{n}", np.int64, ()), declare(f"going{n}", bool, ()), declare(f"carried{n}")
        body = self.body(lambda _, going, carried: (self.Identity(going), step(carried)), *inputs)
        return self.Loop(np.int64(times), np.bool_(True), x, body=body)

    def function(self, class_name, build, arity):
        """A local function, as TorchScript exports a module. Returns what adds a call of it."""
        domain, _, name = class_name.rpartition(".")
        parameters = [f"argument{index}" for index in range(arity)]
        nodes, results = self._apart(build, parameters)
        opsets = [helper.make_opsetid("", self.opset)]
        self.functions.append(helper.make_function(domain, name, parameters, results, nodes, opsets))
        return lambda *inputs, **options: self.node(name, *inputs, domain=domain, outputs=len(results), **options)

    def model(self, *outputs):
        undeclared = [onnx.ValueInfoProto(name=name) for name in outputs]
        graph = helper.make_graph(self.nodes, "net", self.inputs, undeclared, self.constants)
        domains = sorted({node.domain for node in self.nodes} - {""})
        opsets = [helper.make_opsetid("", self.opset), *(helper.make_opsetid(domain, 1) for domain in domains)]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=10, functions=self.functions)
        inferred = onnx.shape_inference.infer_shapes(model).graph.output
        for output, found in zip(model.graph.output, inferred, strict=True):
            if not found.type.tensor_type.HasField("shape"):
                (array,) = open_session(model).run([output.name], self.feeds(1)[0])
                found = declare(output.name, array.dtype, [None] * array.ndim)
            output.CopyFrom(found)
        return model
