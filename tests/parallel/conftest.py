from export.conftest import quantized  # noqa: F401
