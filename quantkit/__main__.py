"""The `quantkit` program: the commands of `quantkit.cli`, with the process's signals."""

import signal


def run() -> None:
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # no traceback while click is imported
    from quantkit.cli import main, signals

    signals.install()
    main(prog_name="quantkit")


if __name__ == "__main__":
    run()
