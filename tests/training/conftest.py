from quantize.conftest import convert, text  # noqa: F401
