"""Runs at the start of each process that the tests launch.

Under Python's defaults, a third of the life of such a process goes to collecting garbage, as it
imports torch and as it exits.
"""

import atexit
import gc

gc.set_threshold(50_000)
atexit.register(gc.freeze)
