"""How models are stored: quantized weights, compressed-tensors, and checkpoint folders."""
