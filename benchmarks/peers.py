"""The other quantizers. `python -m benchmarks.peers PEER MODEL_DIR` runs one in the working directory.

Imports are late so that no peer pays for another's in time or memory.
"""

import os
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from benchmarks.case import Case, read_feeds

PER_CHANNEL_OPSET = 13
# Without VNNI, products of full-range weights saturate; each peer has a setting that gives up a bit to avoid it.
ORT_WEIGHTS = {"per_channel": True, "reduce_range": True}


def ort_default(case: Case, source: Path, target: Path, **settings: Any) -> None:
    from onnxruntime.quantization import quantize_static

    feeds = read_feeds(case.calibration)
    quantize_static(source, target, SimpleNamespace(get_next=lambda: next(feeds, None)), **settings)


def ort_tuned(case: Case, source: Path, target: Path) -> None:
    from onnxruntime.quantization import QuantType

    ort_default(case, source, target, activation_type=QuantType.QUInt8, **ORT_WEIGHTS)


def ort_dynamic(case: Case, source: Path, target: Path) -> None:
    from onnxruntime.quantization import quantize_dynamic

    # Conv is left out because ConvInteger is slower than float.
    quantize_dynamic(source, target, op_types_to_quantize=["MatMul", "Gather", "LSTM"], **ORT_WEIGHTS)


def nncf_mixed(case: Case, source: Path, target: Path) -> None:
    os.environ["NNCF_CI"] = "1"  # turns its telemetry off
    import nncf
    import onnx

    model = onnx.load(source)
    attention_layers = [node for node in model.graph.node if node.op_type == "Softmax"]
    result = nncf.quantize(
        model,
        nncf.Dataset(list(read_feeds(case.calibration))),
        preset=nncf.QuantizationPreset.MIXED,
        model_type=nncf.ModelType.TRANSFORMER if len(attention_layers) >= 4 else None,
        advanced_parameters=nncf.AdvancedQuantizationParameters(overflow_fix=nncf.OverflowFix.ENABLE),
    )
    onnx.save(result, target)


PEERS: dict[str, Callable[[Case, Path, Path], None]] = {
    "ort-default": ort_default,
    "ort-tuned": ort_tuned,
    "ort-dynamic": ort_dynamic,
    "nncf": nncf_mixed,
}


def preprocess(model: Path) -> Path:
    """The step that onnxruntime advises before quantizing."""
    from onnxruntime.quantization import quant_pre_process

    source, result = _with_per_channel_opset(model), Path("preprocessed.onnx").absolute()
    try:
        quant_pre_process(source, result)
    except Exception as error:  # symbolic shape inference raises plain Exception, and often
        print(f"pre-processing again without symbolic shapes, after {error!r}")
        quant_pre_process(source, result, skip_symbolic_shape=True)
    return result


def _with_per_channel_opset(path: Path) -> Path:
    import onnx

    model, copy = onnx.load(path), Path("float.onnx").absolute()
    if any(opset.domain in ("", "ai.onnx") and opset.version < PER_CHANNEL_OPSET for opset in model.opset_import):
        model = onnx.version_converter.convert_version(model, PER_CHANNEL_OPSET)
    # Always a copy, since the peers also write beside their input.
    onnx.save(model, copy)
    return copy


def _hide_torch() -> None:
    """The peers import PyTorch if they find it, and it is only installed to build the models.

    An entry of None in sys.modules would be shorter, but libraries take that entry for a loaded module.
    """

    class WithoutTorch(PathFinder):
        @classmethod
        def find_spec(cls, name: str, *search: Any) -> ModuleSpec | None:
            return None if name == "torch" else super().find_spec(name, *search)

    sys.meta_path[sys.meta_path.index(PathFinder)] = WithoutTorch


def main() -> None:
    _hide_torch()
    peer, case = sys.argv[1], Case(Path(sys.argv[2]))
    PEERS[peer](case, preprocess(case.model), case.output(peer))


if __name__ == "__main__":
    main()
