"""The refusals of a file that is opened without `allow_code`, and how large and how deeply nested it may be."""

import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

MAX_UNPACKED_BYTES = 4 * 2**30
MAX_DATA_BYTES = 256 * 2**20
MAX_PICKLE_BYTES = 8 * 2**20
MAX_DEPTH = 100
_MAX_VALUES = 1_000_000
WAY_OUT = "If you trust the file, pass `allow_code=True`"


class NeedsCode(Exception):
    """A pickle holds something that is not on the allow-list. The argument says what."""

    def refusal(self, subject: str) -> str:
        return f"{subject} holds {self}. Opening a file runs no code from it. {WAY_OUT}"


class OverLimit(ValueError):
    def __init__(self, excess: str) -> None:
        super().__init__(f"The file is past a limit: {excess}. {WAY_OUT}.")

    def __reduce__(self) -> tuple[Any, ...]:
        return ValueError, self.args


class Budget:
    """Counts what the pickles of one file make. A few bytes of pickle can name one large value a million times."""

    def __init__(self) -> None:
        self.spent, self._n_bytes = 0, 0

    def spend(self, n_values: int) -> None:
        self.spent += n_values
        if self.spent > _MAX_VALUES:
            raise OverLimit(f"its pickles hold more than {_MAX_VALUES:,} values")

    def spend_bytes(self, n_bytes: int) -> None:
        self._n_bytes += n_bytes
        check_size("its arrays and tensors", self._n_bytes, MAX_UNPACKED_BYTES)


def check_size(what: str, n_bytes: int, limit: int) -> None:
    if n_bytes > limit:
        raise OverLimit(f"{what} would unpack to {n_bytes / 2**20:,.0f} MiB, and {limit / 2**20:,.0f} MiB are allowed")


def unpacked_size(archive: zipfile.ZipFile) -> int:
    """Return the most that `read_member` can return for all the members together."""
    if any(member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for member in archive.infolist()):
        raise OverLimit("only stored and deflated members can be unpacked within a bound")
    return sum(member.file_size for member in archive.infolist())


def read_member(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> bytes:
    """Read a member, inflating no more than its stated size, unlike `archive.read`. The extra byte reaches the checksum."""
    with archive.open(member) as stream:
        return stream.read(member.file_size + 1)


def check_nesting(what: str, value: Any) -> None:
    level, n_values = [value], 0
    for _ in range(MAX_DEPTH + 1):
        containers = [item for item in level if isinstance(item, dict | list | tuple | set)]
        if not containers:
            return
        n_values += sum(map(len, containers))
        if n_values > _MAX_VALUES:
            raise OverLimit(f"{what} holds more than {_MAX_VALUES:,} values")
        level = [item for held in containers for item in ([*held, *held.values()] if isinstance(held, dict) else held)]
    raise too_deep(what)


def too_deep(what: str) -> OverLimit:
    return OverLimit(f"{what} is nested more than {MAX_DEPTH} levels deep")


@contextmanager
def damage_reported(name: str) -> Iterator[None]:
    """Report a reader's error as a damaged file. The readers of zips, JSON and tensors raise a dozen kinds of exception."""
    try:
        yield
    except (OverLimit, MemoryError):
        raise
    except NeedsCode as error:
        raise ValueError(f"{error.refusal(name)}.") from None
    except Exception as error:
        raise ValueError(f"{name} is damaged ({type(error).__name__}: {error}). Use another copy of it.") from error
