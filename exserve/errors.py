"""The errors that exserve raises. Each survives pickling, so it keeps its type across Ray."""

from typing import Self


class ExserveError(Exception):
    """The base of every error below."""


class InvalidRequestError(ExserveError, ValueError):
    """The request is wrong, and sending it again will not help. `param` names the field."""

    def __init__(self, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.param = param
        self.code = code

    @classmethod
    def of(cls, field: str, reason: str, code: str | None = None) -> Self:
        return cls(f"{field}: {reason}", field, code)


class ModelNotFoundError(ExserveError, LookupError):
    """No model of that name is being served."""


class OverloadedError(ExserveError):
    """The queue is full. Try again after `retry_after_s` seconds."""

    def __init__(self, message: str, retry_after_s: int = 1) -> None:
        super().__init__(message)
        self.retry_after_s = retry_after_s


class UnavailableError(ExserveError):
    """The replica or its engine went away. The same request may succeed on another."""


class DeadlineError(ExserveError, TimeoutError):
    """The answer was not complete within the request's `deadline_s`."""

    def __init__(self, message: str = "the answer was not complete within deadline_s") -> None:
        super().__init__(message)


class GenerationError(ExserveError):
    """The engine failed on this request, and carried on with the others."""


class DeadEndError(GenerationError):
    """The request's own constraints and bans left no way to go on."""


class ConfigError(ExserveError, ValueError):
    """A setting is wrong."""


class ModelLoadError(ExserveError):
    """A model is missing, damaged, unsupported or too large."""
