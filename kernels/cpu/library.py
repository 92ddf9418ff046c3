"""Finding the builds of the C++ kernels that this CPU runs."""

import ctypes
from ctypes import c_char_p, c_double, c_float, c_int, c_int64, c_void_p
from functools import cache
from importlib import metadata
from pathlib import Path

from quantkit.errors import QuantkitError
from quantkit.kernels.cpu.abi import LAYOUT_VERSION, Op

BUILDS = ("avx512", "avxvnni", "avx512bw", "avx2", "i8mm", "neon", "portable")  # fastest first
FAST_IN_INT16 = ("avx512", "avxvnni", "avx2")  # the others multiply float32 at the same rate
_REINSTALL = "Install quantkit again, from its clone or wheel."


def _path(build: str) -> Path | None:
    # Not relative to this file: an editable install keeps what it compiled outside the checkout.
    try:
        path = Path(str(metadata.distribution("quantkit").locate_file("quantkit/lib")))
    except metadata.PackageNotFoundError:
        return None
    return next(path.glob(f"kernels-{build}.so"), None)


@cache
def load(build: str) -> ctypes.CDLL:
    path = _path(build)
    if path is None:
        raise QuantkitError(f"The {build} kernels were not built. {_REINSTALL}")
    try:
        library = ctypes.CDLL(str(path))
    except OSError as error:
        raise QuantkitError(f"Cannot load the kernels: {error}. {_REINSTALL}") from None
    if (library.qk_layout_version(), library.qk_op_bytes()) != (LAYOUT_VERSION, ctypes.sizeof(Op)):
        raise QuantkitError(f"{path} was built from other source. {_REINSTALL}")
    library.qk_run.argtypes = (c_void_p, c_int, c_int, c_void_p, c_void_p, c_int, c_int)
    library.qk_pack_codes.argtypes = (c_void_p, *[c_int] * 4, c_void_p, c_void_p, c_int)
    library.qk_product_bytes.restype = c_int64
    library.qk_weigh.argtypes = (c_void_p, c_int, c_float, c_float, c_float, c_void_p)
    library.qk_draw.argtypes = (c_void_p, c_int, c_double)
    library.qk_supports.argtypes = (c_char_p,)
    return library


def available() -> list[str]:
    """Fastest first. Empty if there was no compiler at install time."""
    if _path("portable") is None:
        return []
    supports = load("portable").qk_supports
    return [build for build in BUILDS if _path(build) and supports(build.encode())]
