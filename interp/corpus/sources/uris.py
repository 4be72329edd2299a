"""Naming and opening URIs. A URI here is either a local POSIX path or an fsspec URL."""

import io
import re
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, BinaryIO
from urllib.parse import unquote

from interp.workspace.manifest import Source
from interp.workspace.store import Store
from sae.errors import LouvreError, UserError
from sae.hub import enforce_hub_timeout

ABSOLUTE_URI_PATTERN = r"/|[A-Za-z]:/|[\w+.-]{2,}://"
SEQUENTIAL_READ_BYTES = 8 * 2**20
"""Bytes that one request fetches when a remote file is read from start to end."""


class SourceUnavailableError(LouvreError):
    """A server failed. That implies nothing about the file, so no image is marked as skipped."""


def is_url(uri: str) -> bool:
    return "://" in uri and not uri.startswith("/")


def validate_url(url: str) -> str:
    """Return `url` with a lower-case scheme and no trailing slash. Reject chained URLs, credentials and queries."""
    scheme, _, address = url.partition("://")
    if not re.fullmatch(r"[\w+.-]+", scheme) or "::" in address.partition("/")[2]:
        raise UserError("Chained URLs are not supported. Give the URL of the directory or archive itself.")
    user_info = address.partition("/")[0].rpartition("@")[0]
    password_match = re.match(r"[^/]*:(?!\d*/).*@", address)  # A password may contain a slash.
    if (
        "?" in address
        or ":" in user_info
        or password_match
        or (user_info and scheme.lower() in ("http", "https", "hf"))
    ):
        raise UserError(
            f"This {scheme}:// URL has a password, a token or a query in it, which a workspace would store. "
            "Remove it, and authenticate through HF_TOKEN or fsspec's configuration."
        )
    return f"{scheme.lower()}://{address.rstrip('/')}"


def resolve_source_name(store: Store, uri: str | Path) -> str:
    """Return the name under which `store` records the source at `uri`."""
    uri_text = str(uri)
    if not is_url(uri_text) and not Path(uri_text).exists():
        uri_text = re.sub(r"^([\w+]{2,}):/", r"\1://", uri_text)  # pathlib drops the second slash.
    if uri_text.startswith("file://"):
        uri_text = unquote(uri_text.removeprefix("file://"))
    return validate_url(uri_text) if is_url(uri_text) else store.get_source_name(uri_text)


def get_source_uri(store: Store, name: str) -> str:
    """Return the absolute path or URL of the source `name`."""
    return name if is_url(name) else store.get_source_path(name).as_posix()


def get_parent_uri(uri: str) -> str:
    return uri.rpartition("/")[0]


def join_uri(base_uri: str, name: str) -> str:
    """Return `name` relative to `base_uri`, or unchanged if it is absolute."""
    return name if re.match(ABSOLUTE_URI_PATTERN, name) else f"{base_uri}/{name}"


def get_file_base_uri(uri: str, source: Source) -> str:
    """Return the directory that the file names of `source`, which is at `uri`, are relative to."""
    return uri if source.form == "folder" else get_parent_uri(uri)


def get_path_base_uri(uri: str, source: Source) -> str:
    """Return the directory or archive that the record paths of `source`, which is at `uri`, are relative to."""
    return uri if source.form in ("folder", "file") else get_parent_uri(uri)


def is_source_available(store: Store, name: str) -> bool:
    """Return whether the source `name` exists locally. A URL counts as available without a request."""
    path = store.get_source_path(name)
    return is_url(name) or path.exists() or ("*" in path.name and path.parent.exists())


@contextmanager
def translate_network_errors(url: str) -> Iterator[None]:
    """Re-raise any exception except `FileNotFoundError` as a `SourceUnavailableError` that names `url`."""
    try:
        with enforce_hub_timeout() if url.startswith("hf://") else nullcontext():
            yield
    except FileNotFoundError:
        raise
    except Exception as error:  # Each protocol's library has exceptions of its own.
        # Strip query strings, because a redirect URL can contain a signature.
        cause = re.sub(r"\?\S+", "", " ".join(str(error).split()))[:200] or type(error).__name__
        raise SourceUnavailableError(
            f"Could not read {url} ({cause}). Check the connection and your access, then retry."
        ) from None


def get_filesystem(url: str) -> tuple[Any, str]:
    """Return the fsspec filesystem of `url`, and the path within it."""
    import fsspec

    protocol = url.partition("://")[0]
    try:
        fsspec.get_filesystem_class(protocol)
    except (ImportError, ValueError) as error:
        raise UserError(f"{protocol}:// URLs cannot be read here: {str(error).rstrip('.')}.") from error
    with translate_network_errors(url):
        return fsspec.core.url_to_fs(url)


def read_uri_bytes(uri: str) -> bytes:
    if not is_url(uri):
        return Path(uri).read_bytes()
    filesystem, path = get_filesystem(uri)
    with translate_network_errors(uri):
        return filesystem.cat_file(path)


def open_uri(uri: str, buffer_size: int = SEQUENTIAL_READ_BYTES) -> BinaryIO:
    """Open `uri` as a seekable binary file. A remote file is fetched in ranges of at least `buffer_size` bytes."""
    return io.BufferedReader(_RemoteFile(uri), buffer_size) if is_url(uri) else Path(uri).open("rb")


class _RemoteFile(io.RawIOBase):
    """A remote file.

    Network failures raise `SourceUnavailableError`, which archive readers cannot mistake for corruption.
    """

    def __init__(self, url: str) -> None:
        filesystem, path = get_filesystem(url)
        self._url, self._position = url, 0
        with translate_network_errors(url):
            self._file = filesystem.open(path, "rb", cache_type="none")
            self._size: int = self._file.seek(0, io.SEEK_END)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, self._size)[whence]
        if position < 0:
            raise OSError("seek before the start")
        self._position = position
        return position

    def readall(self) -> bytes:
        return self.read(max(0, self._size - self._position)) or b""

    def readinto(self, buffer: Any) -> int:
        if (byte_count := min(len(buffer), self._size - self._position)) <= 0:
            return 0
        with translate_network_errors(self._url):
            self._file.seek(self._position)
            chunk = self._file.read(byte_count)
            if not chunk:
                raise EOFError("the response was shorter than the reported file size")
        buffer[: len(chunk)] = chunk
        self._position += len(chunk)
        return len(chunk)

    def close(self) -> None:
        if hasattr(self, "_file"):
            self._file.close()
        super().close()
