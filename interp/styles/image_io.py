"""Reading input images, and writing stylised ones."""

import io
from collections.abc import Callable
from pathlib import Path

from PIL import ExifTags, Image

from interp.corpus.directory_scan import find_images
from interp.workspace.atomic_files import write_bytes
from interp.workspace.outputs import check_outputs, protect_outputs
from interp.workspace.store import Store
from sae.errors import UserError
from sae.images import FORMATS, UnreadableImageError, normalize_image, read_image

ImageInput = str | Path | bytes | Image.Image

_FORMATS_BY_SUFFIX = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG", ".webp": "WEBP"}
_SOFTWARE_TAG_PREFIX = "louvre "


def load_image(image_input: ImageInput, min_side: int | None = None) -> Image.Image:
    """Decode `image_input` to sRGB, with its EXIF orientation applied and transparency composited on white."""
    if isinstance(image_input, Image.Image):
        return normalize_image(image_input.copy())
    source = image_input if isinstance(image_input, bytes) else Path(image_input).expanduser()
    try:
        return read_image(source, min_side)
    except (UnreadableImageError, OSError) as error:
        reason = error.strerror if isinstance(error, OSError) else error
        raise UserError(f"Cannot read {'the image' if isinstance(source, bytes) else source}: {reason}.") from error


def list_image_files(directory: Path, log_message: Callable[[str], None]) -> dict[str, Path]:
    """Return the image files under `directory` by relative path. Unreadable ones are reported to `log_message`."""
    entries = find_images(directory.expanduser())
    for row in entries[entries.status.notna()].itertuples():
        log_message(f"{directory / str(row.path)}: {row.status}. It is left out.")
    entries = entries[entries.status.isna()]
    if entries.empty:
        raise UserError(f"There are no images in {directory}. Give another directory.")
    return dict(zip(entries.path, entries.file, strict=True))


def validate_output_path(store: Store, path: Path) -> None:
    """Raise `UserError` if `path` has no supported image suffix, or is among the files of `store`."""
    if path.suffix.lower() not in _FORMATS_BY_SUFFIX or path.is_dir():
        raise UserError(f"Cannot write an image to {path}. Give -o a file name ending in .png, .jpg or .webp.")
    if store.is_managed_path(path):
        raise UserError(f"{path} is among the workspace's own files. Give -o another path.")


def write_image(path: Path, image: Image.Image, request_hash: str, *, force: bool) -> None:
    """Write `image` to `path` with `request_hash`, the hash of its inputs, as its only EXIF data."""
    exif, buffer = Image.Exif(), io.BytesIO()
    exif[ExifTags.Base.Software] = _SOFTWARE_TAG_PREFIX + request_hash
    image.save(buffer, _FORMATS_BY_SUFFIX[path.suffix.lower()], quality=95, exif=exif)
    with protect_outputs([path], force=force):
        write_bytes(path, buffer.getvalue())


def read_request_hash(path: Path) -> str | None:
    """Return the `request_hash` that `write_image` stored in `path`; None for any other file."""
    try:
        with Image.open(path, formats=FORMATS) as image:
            software = str(image.getexif().get(ExifTags.Base.Software, ""))
    except OSError, Image.DecompressionBombError:
        return None
    return software.removeprefix(_SOFTWARE_TAG_PREFIX) if software.startswith(_SOFTWARE_TAG_PREFIX) else None


def is_up_to_date(path: Path, request_hash: str, *, redo: bool, force: bool) -> bool:
    """Return whether `path` already has the result of `request_hash`, and `redo` is false.

    Otherwise `path` must be written, so raise `UserError` if it is a user's file and `force` is false.
    """
    if not redo and path.is_file() and read_request_hash(path) == request_hash:
        return True
    check_outputs([path], force=force)
    return False
