"""What patched models have done in this process, for the report of `python -m torchmask run`."""

from collections import Counter

# Layers by the plural name of their rewrite.
fused: Counter[str] = Counter()
# The positions of the batches that packed models were "given", and how many they "skipped".
positions: Counter[str] = Counter()
# Each reason for which something stayed stock, in the order of its first use.
declined: dict[str, None] = {}
