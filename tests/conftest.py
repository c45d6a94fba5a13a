import os
import signal

# One CPU class for every test and its child processes, so that results are the same on any CPU and nothing is timed.
os.environ["QTOOL_TARGET"] = "vnni-intel"

# A script's `&` starts pytest with SIGINT ignored, and child processes would inherit that. Tests send them Ctrl-C.
signal.signal(signal.SIGINT, signal.default_int_handler)
