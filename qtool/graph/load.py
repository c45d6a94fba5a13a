"""Reading a model file, and saying what is wrong with one that is not a model."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

import onnx
import onnx_ir as ir

from qtool.errors import InputError
from qtool.files import opened, read_head
from qtool.graph.protos import densify, hide_maps
from qtool.graph.query import array_of, bodies, input_at, is_constant, op_of, producer, rank_of, top_graphs
from qtool.limits import MAX_INLINED_NODES, MAX_NESTING

_EXPORT_TORCH = "export the model with torch.onnx.export"
# Offset and bytes that identify a file's format, what it is, and what to do.
_OTHER_FORMATS = (
    (0, b"PK\x03\x04", "is a zip archive, such as a PyTorch checkpoint, not ONNX", _EXPORT_TORCH),
    (0, b"\x80\x02", "is a pickle, such as a PyTorch checkpoint, not ONNX", _EXPORT_TORCH),
    (0, b"\x80\x04", "is a pickle, such as a PyTorch checkpoint, not ONNX", _EXPORT_TORCH),
    (4, b"TFL3", "is a TFLite model, not ONNX", "convert it with tf2onnx"),
    (4, b"ORTM", "is in onnxruntime's own .ort format", "use the .onnx file it was made from"),
    (0, b"\x89HDF", "is an HDF5 file, such as a Keras model, not ONNX", "convert it with tf2onnx"),
    (0, b"\x80\x05", "is a pickle, such as a scikit-learn model, not ONNX", "convert it with skl2onnx"),
    (0, b"\x1f\x8b", "is a gzip archive, not a model", "unpack it"),
    (0, b"GGUF", "is a GGUF model, not ONNX", "use an ONNX export of the model"),
    (8, b'{"', "holds safetensors weights without a graph", _EXPORT_TORCH),
    (0, b"<!DOCTYPE", "is a web page, not a model", "download the file itself"),
    (0, b"<!doctype", "is a web page, not a model", "download the file itself"),
)
_FETCH_AGAIN = "download or export it again"
_GIVE_MODEL = "give the path of an .onnx file"
_PROTOBUF_BYTES = 2 << 30


@dataclass(frozen=True)
class ModelFile:
    """A model, and the files it came from: the .onnx file, then any external data."""

    model: ir.Model
    files: tuple[Path, ...]

    @property
    def path(self) -> Path:
        return self.files[0]

    @property
    def size(self) -> int:
        return sum(file.stat().st_size for file in self.files)

    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        for path in self.files:
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
        return digest.hexdigest()


def load_model(path: Path) -> ModelFile:
    proto = _parse(path)
    try:
        densify(proto, path)
        model = ir.serde.deserialize_model(hide_maps(proto))
        _check_nesting(model, path)
        external = _detach_tensors(model, path)
    except (InputError, MemoryError):
        raise
    except Exception as error:  # the deserializer has no narrower error for a malformed model
        raise InputError(path, f"is a damaged ONNX model ({_root_cause(error)})", _FETCH_AGAIN) from error
    return ModelFile(model, (path, *sorted(external)))


def _parse(path: Path) -> onnx.ModelProto:
    with opened(path, _GIVE_MODEL) as file:
        if not (head := file.read(32)):
            raise InputError(path, "is empty", _FETCH_AGAIN)
        for offset, magic, fact, remedy in _OTHER_FORMATS:
            if head.startswith(magic, offset):
                raise InputError(path, fact, remedy)
        if path.stat().st_size > _PROTOBUF_BYTES:
            raise InputError(path, "is over the 2 GB that an .onnx file can hold", f"{_GIVE_MODEL}, not of its weights")
        raw = path.read_bytes()
    try:
        proto = onnx.load_model_from_string(raw)
    except MemoryError:
        raise
    except Exception as error:  # protobuf's backends raise different classes
        fact = f"is truncated, nested more than {MAX_NESTING} deep, or not an ONNX model"
        raise InputError(path, fact, _FETCH_AGAIN) from error
    if not proto.graph.output or not proto.opset_import:
        raise InputError(path, "is truncated or not an ONNX model: it has no outputs or no opset", _FETCH_AGAIN)
    if not _strings_are_utf8(proto):
        raise InputError(path, "is a damaged ONNX model (a name in it is not UTF-8)", _FETCH_AGAIN)
    return proto


def _strings_are_utf8(message: object) -> bool:
    """Return whether every string field is valid UTF-8. protobuf gives bytes for one that is not."""
    if isinstance(message, onnx.TensorProto):  # listing its fields would copy its data
        return isinstance(message.name, str)
    for field, content in message.ListFields():  # type: ignore[attr-defined]
        single = isinstance(content, str | bytes | int | float) or hasattr(content, "ListFields")
        items = [content] if single else content
        if field.type == field.TYPE_STRING and not all(isinstance(item, str) for item in items):
            return False
        if field.type == field.TYPE_MESSAGE and not all(_strings_are_utf8(item) for item in items):
            return False
    return True


def _root_cause(error: BaseException) -> str:
    while error.__cause__:
        error = error.__cause__
    return (str(error).splitlines() or [type(error).__name__])[0][:200]


def _check_nesting(model: ir.Model, path: Path) -> None:
    measured: dict[ir.Graph, tuple[int, int]] = {}

    def measure(graph: ir.Graph, level: int) -> tuple[int, int]:
        """Return the number of levels below a graph, and its node count once functions are inlined."""
        if graph not in measured and level <= MAX_NESTING:
            called = [model.functions[key].graph for node in graph if (key := node.op_identifier()) in model.functions]
            below = [measure(inner, level + 1) for inner in (*called, *(b for node in graph for b in bodies(node)))]
            measured[graph] = max((depth + 1 for depth, _ in below), default=0), len(graph) + sum(n for _, n in below)
        if level > MAX_NESTING or level + measured[graph][0] > MAX_NESTING:
            fact = f"nests subgraphs or functions more than {MAX_NESTING} deep, or a function calls itself"
            raise InputError(path, fact, "export it with less nesting")
        return measured[graph]

    if measure(model.graph, 0)[1] > MAX_INLINED_NODES:
        fact = f"has more than {MAX_INLINED_NODES:,} nodes once its functions are inlined"
        raise InputError(path, fact, "export it with loops instead of repeated calls")


def _detach_tensors(model: ir.Model, path: Path) -> set[Path]:
    """Copy embedded tensors out of the protobuf, so that it can be freed, and return the external data files."""
    external: set[Path] = set()

    def detach(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        if isinstance(tensor, ir.ExternalTensor):
            external.add(_external_file(tensor, path))
            return tensor
        if isinstance(tensor, ir.StringTensor) or tensor.dtype.bitwidth < 8:
            return tensor
        return ir.Tensor(tensor.numpy(), tensor.dtype, name=tensor.name)

    for graph in (graph for top in top_graphs(model) for graph in (top, *top.subgraphs())):
        for value in graph.initializers.values():
            if value.const_value is not None:
                value.const_value = detach(value.const_value)
        for node in graph:
            _check_conv_weight(node)
            for name, found in list(node.attributes.items()):
                _check_attribute(found, node)
                if found.type == ir.AttributeType.TENSOR and not found.is_ref():
                    tensor = detach(found.as_tensor())
                    if isinstance(tensor, ir.ExternalTensor):  # only initializers are moved along with a model
                        tensor = ir.Tensor(array_of(tensor), tensor.dtype, name=tensor.name)
                    node.attributes[name] = ir.AttrTensor(name, tensor)
    return external


def _check_conv_weight(node: ir.Node) -> None:
    """Refuse a convolution's weight that has no spatial axis, because onnxruntime 1.20 aborts on it."""
    if op_of(node) in ("Conv", "ConvTranspose"):
        stored = producer(weight := input_at(node, 1), "DequantizeLinear")
        weight = input_at(stored, 0) if stored else weight
        if is_constant(weight) and (rank_of(weight) or 0) < 3:
            raise ValueError(f"the weight of node '{node.name}' has too few axes")


def _check_attribute(found: ir.Attr, node: ir.Node) -> None:
    if found.is_ref():
        return
    if found.type == ir.AttributeType.UNDEFINED:
        raise ValueError(f"the attribute '{found.name}' of node '{node.name}' has no type")
    # Older releases of onnx and onnxruntime divide by these, and the process dies.
    if found.name == "strides" and not node.domain and found.type == ir.AttributeType.INTS and 0 in found.as_ints():
        raise ValueError(f"node '{node.name}' has a stride of 0")


def _external_file(tensor: ir.ExternalTensor, path: Path) -> Path:
    """Return the file that holds an external tensor, after checking that it is beside the model and whole."""
    location = Path(tensor.location)
    file = path.parent / location
    # A download cache links both files into one folder of blobs, which is the model's folder too.
    folders = (path.parent.resolve(), path.resolve().parent)
    if location.is_absolute() or ".." in location.parts or not any(map(file.resolve().is_relative_to, folders)):
        fact = f"keeps weights in '{location}', which is outside the model's folder"
        raise InputError(path, fact, "save the model again with its external data beside it")
    if not file.is_file():
        raise InputError(path, f"its external data file '{location}' is missing", f"put it in {folders[0]}")
    read_head(file, 32, "check its permissions")
    if (tensor.offset or 0) < 0 or min(tensor.shape.numpy(), default=0) < 0 or tensor.dtype == ir.DataType.STRING:
        raise ValueError(f"the weight '{tensor.name}' has no valid place in '{location}'")
    if file.stat().st_size < (tensor.offset or 0) + tensor.nbytes:
        raise InputError(file, f"is truncated: the weight '{tensor.name}' lies past its end", _FETCH_AGAIN)
    tensor.base_dir = path.parent
    return file
