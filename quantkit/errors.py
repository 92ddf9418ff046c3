"""The one exception that callers need to know."""


class QuantkitError(Exception):
    """Something the user can mend. The message gives the cause, then the fix."""


class NoFamilyError(QuantkitError):
    """No family implements this model, or one `setting` of its config. transformers still may."""

    def __init__(self, message: str, setting: str | None = None) -> None:
        super().__init__(message)
        self.setting = setting
