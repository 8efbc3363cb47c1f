"""The public functions and modules, by family. They prepare arguments for the C++ operators."""
