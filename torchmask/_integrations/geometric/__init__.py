"""The rewrite of torch-geometric's layers. Importing its modules imports that library.

layers.py     the class of a patched layer
calls.py      which calls are fused, and the gather, softmax and sum that such a call runs
messages.py   which `message` functions may be given stand-ins for `x_i` and `x_j`
edge_rows.py  those stand-ins, and the kernel that consumes each formula
sorts.py      the sorts of an edge_index, which layers share
"""
