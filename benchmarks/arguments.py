"""What the scripts' command lines share."""

from argparse import ArgumentParser, RawDescriptionHelpFormatter


def script_parser(description: str | None) -> ArgumentParser:
    """Its help starts with a script's docstring, laid out as it is written."""
    return ArgumentParser(description=description, formatter_class=RawDescriptionHelpFormatter)
