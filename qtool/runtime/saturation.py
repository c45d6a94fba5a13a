"""Running a model that has int8 weights so that its outputs do not depend on the CPU.

x86 CPUs without VNNI add two neighbouring products in 16 bits, and clamp the sum. qtool's own weights leave room for
that. Those of a quantization-aware export or of another tool need not, and such a model can be the reference.
"""

from __future__ import annotations

import onnx_ir as ir
import onnxruntime as ort

from qtool.runtime.session import Configure, RuntimeRefusal, Session


def open_without_saturation(model: ir.Model, threads: int = 0, configure: Configure | None = None) -> Session:
    """Return a session that computes what a CPU with VNNI would. A model without int8 weights runs as by default."""

    def open_with(option: str) -> Session:
        def set_options(options: ort.SessionOptions) -> None:
            options.add_session_config_entry(option, "1")
            if configure:
                configure(options)

        return Session(model, threads, set_options)

    try:
        return open_with("session.x64quantprecision")  # where int8 weights could saturate, they are loaded as uint8
    except RuntimeRefusal:
        # That fails where two layers share a weight or a zero point. Layers that are not fused run in float.
        return open_with("session.disable_quant_qdq")
