"""The one exception that callers need to know."""


class QuantkitError(Exception):
    """Something the user can mend. The message gives the cause, then the fix."""
