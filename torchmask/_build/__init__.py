"""Compiles the C++ and CUDA libraries on first use, and caches them."""
