"""The CPU back end: C++ kernels, and the Python that compiles a graph for them."""
