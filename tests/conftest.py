import os

# One CPU class for every test and its child processes, so that results are the same on any CPU and nothing is timed.
os.environ["QTOOL_TARGET"] = "vnni-intel"
