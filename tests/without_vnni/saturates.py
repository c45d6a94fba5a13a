"""Exit with 0 if onnxruntime's int8 product saturates in this process, as it does with AVX2 and no VNNI."""

import sys

import numpy as np
import onnx
import onnxruntime

MODEL = """
<ir_version: 8, opset_import: ["": 17]>
product (uint8[1, 2] x) => (int32[1, 1] y) <int8[2, 1] w = {127, 127}> { y = MatMulInteger(x, w) }
"""

if __name__ == "__main__":
    session = onnxruntime.InferenceSession(onnx.parser.parse_model(MODEL).SerializeToString())
    total = session.run(None, {"x": np.full((1, 2), 255, np.uint8)})[0].item()
    print(f"255 * 127 + 255 * 127 comes out as {total}, for {2 * 255 * 127}.")
    sys.exit(total != np.iinfo(np.int16).max)
