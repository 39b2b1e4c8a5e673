"""Writing a file so that no failure harms the previous one, and saying what is wrong with one that cannot be read."""

import errno
import io
import os
import secrets
import shutil
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

File = str | os.PathLike[str] | IO[bytes] | io.BufferedIOBase
Content = bytes | Callable[[IO[bytes]], None]
"""A file's bytes; or, where those are too many to hold twice, a function that writes them."""


def write_file(file: File, content: Content, suffix: str = "") -> None:
    """Replace the file in one step. As in SB3, a path without a suffix gets `suffix`, and missing folders are made."""
    if not isinstance(file, str | os.PathLike):
        _write(_binary_stream(file, "write"), content)
        return
    path = wanted = Path(file) if Path(file).suffix else Path(f"{Path(file)}{suffix}")
    while path.is_dir():
        path = Path(f"{path}_2")
    try:
        if path.exists() and not path.is_file():  # A pipe or a device must stay what it is.
            with path.open("wb") as stream:
                _write(stream, content)
            return
        target = Path(os.path.realpath(path))
        draft = _write_draft(target, content)
    except OSError as error:
        raise OSError(error.errno, f"Could not save ({error.strerror}); any earlier file is untouched", str(path)) from error
    try:
        os.replace(draft, target)
    except OSError:
        _overwrite(target, content, draft)
    if path != wanted:  # Only now, since a filter may turn the warning into an error.
        warnings.warn(f"Path '{wanted}' is a folder. Saved as '{path}' instead.", stacklevel=2)


def _write(stream: IO[bytes], content: Content) -> None:
    if callable(content):
        return content(stream)
    while (n_written := stream.write(content)) and n_written < len(content):  # An unbuffered file may take only a part.
        content = content[n_written:]


def _write_draft(path: Path, content: Content) -> Path:
    """Write the content to a hidden file beside `path`, and return that."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.exists() and not os.access(path, os.W_OK):  # Renaming would get around the write protection.
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
    draft = path.with_name(f".{path.name[:40]}.{secrets.token_hex(4)}.tmp")
    try:
        with draft.open("xb") as stream:
            _copy_permissions(path, draft)
            _write(stream, content)
            _sync(stream)
    except BaseException:
        with suppress(OSError):
            draft.unlink()
        raise
    return draft


def _overwrite(path: Path, content: Content, draft: Path) -> None:
    """Write in place, where renaming fails: on an S3 mount, or on Windows under a reader. The draft stays until it is done."""
    try:
        with path.open("wb") as stream:
            _write(stream, content)
            _sync(stream)
    except OSError as error:
        problem = f"Could not write '{path}' ({error.strerror or error}). What was to be saved is whole in this file"
        raise OSError(error.errno, problem, str(draft)) from error
    with suppress(OSError):
        draft.unlink()


def _sync(stream: IO[bytes]) -> None:
    stream.flush()
    try:
        os.fsync(stream.fileno())
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP):  # Some mounts have no such call.
            raise


def _copy_permissions(source: Path, target: Path) -> None:
    """Copy a file's group, owner and mode, as far as there is a source and the system and the user's rights allow."""
    with suppress(OSError, AttributeError):
        os.chown(target, -1, source.stat().st_gid)
        os.chown(target, source.stat().st_uid, -1)
    with suppress(OSError):
        shutil.copymode(source, target)


@contextmanager
def open_file(file: File, suffix: str = "") -> Iterator[IO[bytes]]:
    """Yield a seekable stream at the start of a file that has contents. As in SB3, a path may leave out `suffix`."""
    if isinstance(file, str | os.PathLike):
        with _find(Path(file), suffix).open("rb") as stream:
            yield _with_contents(stream)
    else:
        yield _with_contents(_binary_stream(file, "read"))


def _find(path: Path, suffix: str) -> Path:
    candidates = [path, Path(f"{path}{suffix}")]
    for candidate in candidates:
        if candidate.exists() and not candidate.is_dir():
            return candidate
    if path.is_dir():
        inside = ", ".join(sorted(found.name for found in path.glob(f"*{suffix}"))[:5])
        hint = f", such as {inside}" if inside else ""
        raise IsADirectoryError(errno.EISDIR, f"This is a folder. Give the path of a saved file{hint}", str(path))
    with_suffix = f", with or without `{suffix}`" if suffix and path.suffix != suffix else ""
    raise FileNotFoundError(errno.ENOENT, f"There is no such file{with_suffix}", str(path.absolute()))


def _binary_stream(file: Any, method: str) -> Any:
    if isinstance(file, io.TextIOBase) or not hasattr(file, method):
        raise TypeError(f"`path` must be a path or a file opened in binary mode, got {type(file).__name__}.")
    return file


def _with_contents(stream: Any) -> IO[bytes]:
    if hasattr(stream, "seek") and not hasattr(stream, "seekable"):  # Python 3.10's SpooledTemporaryFile.
        stream.seek(0)
    if not (hasattr(stream, "seekable") and stream.seekable()):
        stream = io.BytesIO(stream.read())
    stream.seek(0)
    head = stream.read(64)
    stream.seek(0)
    if not head:
        raise ValueError(f"{name_of(stream)} is empty (0 bytes). The save or the copy that made it did not finish.")
    if head.startswith(b"version https://git-lfs"):
        raise ValueError(f"{name_of(stream)} is a Git LFS pointer, not the file itself. Fetch that with `git lfs pull`.")
    return stream


def name_of(file: File) -> str:
    """Return what to call a file at the start of an error."""
    name = file if isinstance(file, str | os.PathLike) else getattr(file, "name", None)
    return f"'{os.fspath(name)}'" if isinstance(name, str | os.PathLike) else "The file"
