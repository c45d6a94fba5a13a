"""Running a model whose float weights are too large to hold: piece by piece, with the weights left in their files.

Each piece takes its weights as inputs. So its session holds none, and they are in memory only while it runs.
"""

from collections.abc import Iterable, Sequence

import numpy as np
import onnx_ir as ir
import onnxruntime as ort

from qtool.feeds import Feed, Outputs
from qtool.graph.pieces import piece
from qtool.graph.query import RANDOM_OPS, constant, initializers, is_constant, mapped, name_of, reachable, read_by
from qtool.graph.save import is_large
from qtool.runtime.session import Configure, Session, without_arena

# Below this, holding the weights is quicker, and the few sessions that are open at once fit in any memory.
STREAMED_BYTES = 1 << 30
PIECE_BYTES = 256 << 20


def is_streamed(model: ir.Model) -> bool:
    return sum(tensor.nbytes for _, tensor in initializers(model) if _is_weight(tensor)) > STREAMED_BYTES


def open_session(model: ir.Model, threads: int = 0, configure: Configure | None = None) -> Session:
    """Return a session whose outputs matter, and not its speed or its kernels."""
    return (StreamedSession if is_streamed(model) else Session)(model, threads, configure)


def weights_to_inputs(graph: ir.Graph) -> dict[str, ir.TensorProtocol]:
    """Make inputs of the graph's large float weights, and return them. The scales of codes stay constant."""
    fixed, weights = _fixed_nodes(graph), {}
    codes = (value for value in graph.initializers.values() if value.dtype in (ir.DataType.INT8, ir.DataType.UINT8))
    readers = [node for value in codes for node in value.consumers()]
    on_codes = set(reachable(readers, lambda node: node.successors() if node in fixed else ()))
    for name, value in list(graph.initializers.items()):
        is_free = not value.is_graph_input() and on_codes.isdisjoint(value.consumers())
        if (tensor := value.const_value) is not None and _is_weight(tensor) and is_free:
            del graph.initializers[name]
            value.const_value, value.type = None, ir.TensorType(tensor.dtype)
            value.shape = ir.Shape(tensor.shape.numpy())
            graph.inputs.append(value)
            weights[name] = tensor
    return weights


class StreamedSession(Session):
    """A piece is opened on the first run, when the types of the tensors that cross its cuts are known."""

    def __init__(self, model: ir.Model, threads: int = 0, configure: Configure | None = None) -> None:
        self._model, self._threads, self._configure = model, threads, configure
        self._runs = _runs_of_nodes(model.graph)
        self._opened: list[tuple[Session, dict[str, ir.TensorProtocol]]] = []
        self.input_names, self.output_names = ([*map(name_of, v)] for v in (model.graph.inputs, model.graph.outputs))
        self._fixed = {name_of(value): constant(value) for value in model.graph.outputs if is_constant(value)}

    def run(self, feed: Feed) -> Outputs:
        known = self._fixed | feed
        for index, nodes in enumerate(self._runs):
            if index == len(self._opened):
                part = _typed_piece(self._model, nodes, known)
                weights = weights_to_inputs(part.graph)
                self._opened.append((Session(part, self._threads, self._set_options), weights))
            session, weights = self._opened[index]
            own = {name: mapped(tensor) for name, tensor in weights.items()}
            known |= session.run(_taken(session.input_names, known) | own)
            del own  # its pages leave the memory before the next piece's come
        return {name: known[name] for name in self.output_names}

    def _set_options(self, options: ort.SessionOptions) -> None:
        if self._configure:
            self._configure(options)
        if options.enable_cpu_mem_arena:
            without_arena(options)


class TimedInPieces:
    """What a default session would take for each of some calls: the sum over its pieces, held in memory one by one.

    Pieces with the same operators and shapes, as a transformer's blocks give, are timed once.
    """

    def __init__(self, model: ir.Model, calls: Sequence[Feed], threads: int) -> None:
        self._calls, self._times = calls, np.zeros(len(calls))
        known, timed = [dict(call) for call in calls], dict[str, list[float]]()
        for nodes in _runs_of_nodes(model.graph):
            part = _typed_piece(model, nodes, known[0])
            feeds = [_taken(map(name_of, part.graph.inputs), values) for values in known]
            sizes = [[*map(np.size, feed.values())] for feed in feeds], [t.size for _, t in initializers(part)]
            is_new = (kind := repr(([node.op_type for node in nodes], sizes))) not in timed
            for value, tensor in initializers(part):  # a new tensor's scratch file goes with the piece
                value.const_value = ir.Tensor(mapped(tensor)) if is_new and _is_weight(tensor) else tensor
            session = (Session if is_new else StreamedSession)(part, threads)
            for values, feed in zip(known, feeds, strict=True):
                values |= session.run(feed)
            if is_new:
                timed[kind] = [session.milliseconds([feed]) for feed in feeds]
            self._times += timed[kind]

    def milliseconds(self, feeds: Sequence[Feed]) -> float:
        return float(self._times[[any(call is feed for feed in feeds) for call in self._calls]].mean())


def _is_weight(tensor: ir.TensorProtocol) -> bool:
    return tensor.dtype in (ir.DataType.FLOAT, ir.DataType.FLOAT16) and is_large(tensor)


def _runs_of_nodes(graph: ir.Graph) -> list[list[ir.Node]]:
    """Cut the nodes that the outputs need before each one whose weights would overfill a piece.

    What is computed from constants goes into each piece that reads it. MatMulNBits, for one, gives wrong results if
    its weights are constant and its scales are not.
    """
    needed = set(reachable([node for value in graph.outputs if (node := value.producer())], _sources))
    fixed, runs, size = _fixed_nodes(graph), [dict[ir.Node, None]()], 0
    for node in (node for node in graph if node in needed and node not in fixed):
        before = reachable([node], lambda reader: [source for source in _sources(reader) if source in fixed])
        nodes = [*sorted(set(before) - {node}, key=fixed.__getitem__), node]
        weights = {value: value.const_value for reader in nodes for value in read_by(reader)}
        own = sum(tensor.nbytes for tensor in weights.values() if tensor is not None and _is_weight(tensor))
        if own and size and size + own > PIECE_BYTES:
            runs, size = [*runs, {}], 0
        runs[-1] |= dict.fromkeys(nodes)
        size += own
    return [list(run) for run in runs]


def _sources(node: ir.Node) -> list[ir.Node]:
    return [source for value in read_by(node) if (source := value.producer())]


def _fixed_nodes(graph: ir.Graph) -> dict[ir.Node, int]:
    """Return the nodes that depend on no input and make no output, each with its position."""
    fixed: dict[ir.Node, int] = {}
    for position, node in enumerate(graph):
        is_inner = node.op_type not in RANDOM_OPS and not any(value.is_graph_output() for value in node.outputs)
        if is_inner and all(is_constant(value) or value.producer() in fixed for value in read_by(node)):
            fixed[node] = position
    return fixed


def _typed_piece(model: ir.Model, nodes: Sequence[ir.Node], known: Outputs) -> ir.Model:
    part = piece(model, nodes, model.graph.outputs)
    fixed = {name_of(value) for node in _fixed_nodes(model.graph) for value in node.outputs}
    part.graph.outputs[:] = [value for value in part.graph.outputs if value.name not in fixed]
    for value in (value for value in part.graph.inputs if value.type is None):
        found = known[name_of(value)]
        kind = ir.TensorType(ir.DataType.from_numpy(np.asarray(found[0] if isinstance(found, list) else found).dtype))
        value.type = ir.SequenceType(kind) if isinstance(found, list) else kind
    return part


def _taken(names: Iterable[str], known: Outputs) -> Feed:
    return {name: known[name] for name in names if name in known}
