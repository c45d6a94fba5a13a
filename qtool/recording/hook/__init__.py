"""The code that runs inside the user's program, where qtool need not be installed.

It is loaded under a name of its own, so its imports are relative. It keeps to the standard library of Python 3.7 and
to numpy, which onnxruntime has loaded by then.
"""
