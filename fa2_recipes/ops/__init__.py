"""Triton kernels, one a file, each beside the PyTorch reference that a CPU runs and that the tests compare it with.

Matrices may be views into wider buffers: only their last dimension must be contiguous. No kernel is specialized on the
number of tokens, so a new batch shape compiles nothing.
"""
