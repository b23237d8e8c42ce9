"""An exception for each status. Each is also the built-in exception that fits it."""

import contextlib
from collections.abc import Iterator, Sequence


class Error(Exception):
    """Any failure that Nybble reports."""


class CancelledError(Error):
    """A request was cancelled."""


class InvalidArgumentError(Error, ValueError):
    """The call is wrong."""


class ParameterError(InvalidArgumentError):
    """The InvalidArgumentError of one parameter of a chat, which a server must name."""

    def __init__(self, parameter: str, reason: str, code: str | None = None) -> None:
        super().__init__(parameter, reason, code)
        self.parameter, self.reason, self.code = parameter, reason, code

    def __str__(self) -> str:
        return f"{self.parameter}: {self.reason}"

    @classmethod
    def too_long(cls, parameter: str, context: int) -> "ParameterError":
        reason = f"the prompt has more than the {context} tokens that the context holds"
        return cls(parameter, reason, "context_length_exceeded")


class NotFoundError(Error, LookupError):
    """No such tensor, file or backend."""


class MissingFileError(NotFoundError, FileNotFoundError):
    """The NotFoundError of a model that cannot be opened."""


class UnimplementedError(Error, NotImplementedError):
    """Valid, but this backend or build cannot do it."""


class UnavailableError(Error, RuntimeError):
    """No driver, no plug-in or no such device."""


class ResourceExhaustedError(Error, MemoryError):
    """Out of memory. The backend still works."""


class DataLossError(Error, OSError):
    """A damaged file."""


class FailedPreconditionError(Error, RuntimeError):
    """Not now: during a capture, or on a backend made before a fork."""


class InternalError(Error, RuntimeError):
    """A device fault, after which the backend never works again."""


# By Abseil's codes.
ERRORS: dict[int, type[Error]] = {
    1: CancelledError,
    3: InvalidArgumentError,
    5: NotFoundError,
    8: ResourceExhaustedError,
    9: FailedPreconditionError,
    12: UnimplementedError,
    13: InternalError,
    14: UnavailableError,
    15: DataLossError,
}


def from_status(code: int, message: str) -> Error:
    return ERRORS.get(code, Error)(message)


@contextlib.contextmanager
def finding_a_file() -> Iterator[None]:
    try:
        yield
    except NotFoundError as error:
        raise MissingFileError(*error.args) from None


def index_of(value: object, choices: Sequence[object], name: str) -> int:
    """The number that the library knows a choice by."""
    if value not in choices:
        raise InvalidArgumentError(f"{name} is {value!r}, but must be one of {tuple(choices)}")
    return choices.index(value)
