"""ONNX, for ONNX Runtime and onnxruntime-genai."""
