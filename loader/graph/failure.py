"""A bad sample, which flows on in the sample's place until something decides what to do."""

import socket
import traceback
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from feedline.errors import AmbiguityError, SampleError, UnreachableError
from feedline.graph.origins import Lazy, OriginCode, OriginCodes, codes_in
from feedline.protocol.errors import chain_of, scrub, scrubbed

# These report damaged data as an OSError that has no error number.
_DECODERS = {"PIL", "bz2", "gzip", "_compression", "compression"}
# So does Arrow, but for its own connections too, which this module doesn't use.
_ARROW_READER = "feedline.datasets.tables.arrow_rows"
# Most libraries have classes of their own for these.
_NAMES_OF_HOST_ERRORS = ("timeout", "outofmemory")
_MOST_FILES_NAMED = 3


def described(error: BaseException) -> str:
    """Its type and text. Python's own MemoryError has no text."""
    blank = "the process ran out of memory. Allow it more, or use smaller samples and buffers."
    return f"{type(error).__name__}: {str(error) or blank * isinstance(error, MemoryError)}"


def may_differ_by_host(error: BaseException) -> bool:
    """Whether another host could succeed, judged by the error and those that led to it."""
    return any(map(_lies_in_host, chain_of(error)))


def _lies_in_host(error: BaseException) -> bool:
    if isinstance(error, OSError):
        if error.errno is not None or isinstance(error, TimeoutError | ConnectionError):
            return True
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        modules = ["", *(frame.f_globals.get("__name__", "") for frame in frames)]
        return modules[-1].partition(".")[0] not in _DECODERS and _ARROW_READER not in modules
    names = " ".join(kind.__name__.lower() for kind in type(error).__mro__)
    is_named_so = any(name in names for name in _NAMES_OF_HOST_ERRORS)
    return is_named_so or isinstance(error, ImportError | MemoryError | UnreachableError)


class Place(NamedTuple):
    """Where a reader before the split met a bad sample."""

    # It tells the element from others of the same sample, and is the same on branches of a fork.
    element: tuple[int, ...]
    # The pass over a stage, and about how many samples that has read; or how many it has in all.
    reading: tuple[int, ...]
    among: int
    is_among_all: bool
    is_on_all_ranks: bool


@dataclass(frozen=True)
class Failure:
    """The operation `stage` failed on the sample with the source index `index`."""

    index: int
    stage: str
    message: str
    where: str = field(default="", repr=False)
    trace: str = field(default="", repr=False)
    host: str = field(default_factory=socket.gethostname, repr=False, compare=False)
    can_skip: bool = field(default=True, repr=False)
    # Whether the data is to blame, so that every host would meet the same failure.
    is_in_data: bool = field(default=False, repr=False)
    cause: BaseException | None = field(default=None, repr=False, compare=False)
    # The codes of the samples in the element, and what a message calls the first.
    samples: tuple[int, ...] = field(default=(), repr=False)
    subject: str = field(default="", repr=False)
    # False if it stands for an unknown number of elements, such as the rest of a file.
    is_one_element: bool = field(default=True, repr=False)
    place: Place | None = field(default=None, repr=False, compare=False)

    @classmethod
    def at(cls, codes: OriginCodes, origin: OriginCode, stage: str, message: str) -> "Failure":
        message, subject, where = map(scrubbed, (message, *codes.describe(origin)))
        samples = tuple(codes_in(origin))
        return cls(codes.index(origin), stage, message, where, samples=samples, subject=subject)

    @classmethod
    def of(
        cls, error: BaseException, codes: OriginCodes, origin: OriginCode, stage: str
    ) -> "Failure":
        scrub(error)
        return replace(
            cls.at(codes, origin, stage, described(error)),
            trace=scrubbed("".join(traceback.format_exception(error))),
            can_skip=not isinstance(error, AmbiguityError),
            is_in_data=not may_differ_by_host(error),
            cause=error,
        )

    @property
    def identity(self) -> tuple[str, tuple[int, ...]]:
        """The same each time that an operation fails on an element."""
        return self.stage, self.samples

    def naming(self, paths: list[str]) -> "Failure":
        """The same, with the files that were read for the sample, unless they are too many."""
        if not 0 < len(paths) <= _MOST_FILES_NAMED:
            return self
        files = scrubbed(" and ".join(paths))
        where = f"{files}, from {self.where}" if self.where else files
        return replace(self, where=where, subject=f"{self.subject}, which names {files}")

    def ending_stream(self, advice: str) -> "Failure":
        """The same, where leaving it out would lose or mispair good samples."""
        return replace(self, message=f"{self.message}\n\n{advice}", can_skip=False)

    def __deepcopy__(self, memo: Any) -> "Failure":
        return self

    def __getstate__(self) -> dict[str, Any]:
        # The exception may not survive pickling; its text does.
        return vars(replace(self, cause=None))

    def origins(self, codes: OriginCodes) -> Lazy:
        return Lazy(codes.origins, self.samples)

    def error(self, codes: OriginCodes, remedy: str = "") -> SampleError:
        lines = [f"{self.stage} failed on {self.subject}: {self.message}"]
        if len(self.samples) > 1:
            count = len(self.samples)
            lines.append(f"It is the first of {count:,} in one element. error.origins lists them.")
        if self.cause is None and self.trace:
            lines.append(f"In the worker on {self.host}:\n{self.trace.rstrip()}")
        error = SampleError("\n\n".join([*lines, remedy]).rstrip(), self.index, self.stage)
        error._origins, error.__cause__ = self.origins(codes), self.cause
        return error


class BadSampleError(Exception):
    """Carries a failure up to the loader, which knows what to advise."""

    def __init__(self, failure: Failure) -> None:
        self.failure = failure


@dataclass(frozen=True)
class BadRow:
    """Stands for a row that a built-in file reader couldn't read.

    The reader yields it, since raising `error` would end its generator and lose the later rows.
    """

    error: Exception
    # How many of the file's rows it stands for.
    rows: int = 1


class OutputError(Exception):
    """Its cause kept an expansion from making the output with this number."""

    def __init__(self, number: int) -> None:
        self.number = number


def has_failure(values: list[Any]) -> bool:
    return Failure in map(type, values)
