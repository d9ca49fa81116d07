"""The one exception that the command line prints without a traceback."""


class InputError(ValueError):
    """Something the user gave cannot be used. The message names the flag or file, and the cause."""


def require(condition: object, message: str) -> None:
    """Refuse the input unless `condition` holds. Write conditions so that NaN fails them."""
    if not condition:
        raise InputError(message)
