"""The parts of gpu.py, which sets up Triton before it imports them."""
