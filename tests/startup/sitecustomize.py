"""Runs at the start of each process that the tests launch.

Under Python's defaults, such a process spends much of its short life collecting garbage while it
imports torch.
"""

import gc

gc.set_threshold(50_000)
