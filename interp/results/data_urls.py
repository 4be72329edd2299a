"""Data URLs, which embed an image in a page or a figure."""

from base64 import b64encode


def to_data_url(webp: bytes) -> str:
    """Return a `data:` URL that contains the WebP file `webp`."""
    return f"data:image/webp;base64,{b64encode(webp).decode()}"
