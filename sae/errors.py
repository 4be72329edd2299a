"""Errors with a user-facing message: one line, with the cause and the fix."""


class LouvreError(Exception):
    """The base class of errors with a known cause."""


class UserError(LouvreError, ValueError):
    """An argument or an input is invalid."""


class DivergenceError(LouvreError):
    """Training produced non-finite values."""


class ModelUnavailableError(LouvreError):
    """A pretrained model could not be fetched or loaded."""


class JobStoppedError(LouvreError):
    """A job ended early with its progress saved. Rerunning the command resumes it."""


def summarize_error(error: BaseException) -> str:
    """Return the first line of the message of `error`, or its type name, for inclusion in another message."""
    return str(error).strip().partition("\n")[0] or type(error).__name__
