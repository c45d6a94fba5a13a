"""What the oldest supported onnxruntime lacks."""

import onnxruntime
import pytest

IS_OLD = tuple(map(int, onnxruntime.__version__.split(".")[:2])) < (1, 23)


def not_on_old(reason):
    return pytest.mark.skipif(IS_OLD, reason=f"onnxruntime 1.20 {reason}")
