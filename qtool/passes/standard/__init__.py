"""This package brings any export to one standard form: a recent opset, plain operators and float32."""
