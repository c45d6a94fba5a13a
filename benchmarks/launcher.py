"""Run a command with its output on stderr, and print its exit status, seconds and peak bytes.

On Linux a child's peak memory starts from its parent's. This script stands between the two, and so must stay small.
"""

import os
import sys
import time

if __name__ == "__main__":
    began = time.perf_counter()
    child = os.posix_spawnp(sys.argv[1], sys.argv[1:], os.environ, file_actions=[(os.POSIX_SPAWN_DUP2, 2, 1)])
    _, status, usage = os.wait4(child, 0)
    unit = 1 if sys.platform == "darwin" else 1024
    print(os.waitstatus_to_exitcode(status), time.perf_counter() - began, usage.ru_maxrss * unit)
