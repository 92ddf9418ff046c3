"""The `quantkit` program: the commands of `quantkit.cli`, with the process's signals."""

import os
import signal


def run() -> None:
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # no traceback while click is imported
    # torch's threads would spin for milliseconds after each call, on the cores that the kernels'
    # threads need next. These are for GCC's OpenMP and for LLVM's, and are read as torch loads.
    os.environ.setdefault("GOMP_SPINCOUNT", "10000")
    os.environ.setdefault("KMP_BLOCKTIME", "0")
    from quantkit.cli import main, signals

    signals.install()
    main(prog_name="quantkit")


if __name__ == "__main__":
    run()
