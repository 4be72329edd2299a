"""Steering an image by a style profile."""

from collections.abc import Callable

from PIL import Image

from sae.dictionary import Dictionary
from sae.encoders import Encoder, embed_images
from sae.errors import UserError
from steering.decoders import Decoder, check_spaces
from steering.styles import StyleProfile

SIZES = range(32, 2049)


def check_size(size: int) -> None:
    """Raise `UserError` unless `size` is in `SIZES`."""
    if size not in SIZES:
        raise UserError(f"Cannot make an image of {size} px. Give --size from {SIZES[0]} to {SIZES[-1]}.")


def resize_long_side(image: Image.Image, size: int) -> Image.Image:
    """Return `image` resized so that its longer side is `size`, preserving the aspect ratio."""
    check_size(size)
    width, height = (max(1, round(side * size / max(image.size))) for side in image.size)
    return image.resize((width, height), Image.Resampling.LANCZOS)


def steer(
    decoder: Decoder,
    encoder: Encoder,
    dictionary: Dictionary,
    image: Image.Image,
    style: StyleProfile,
    alpha: float | None = None,
    *,
    clamp: bool = False,
    report: Callable[[float], None] = lambda fraction: None,
) -> Image.Image:
    """Return `image` with `alpha` (by default the decoder's) times the residual of `style` added to its embedding.

    With `clamp`, the style's concepts are set to those values, regardless of their activations in `image`.
    """
    check_spaces(decoder, encoder, dictionary)
    codes = dictionary.encode(embed_images(encoder, [image]), "cpu").toarray()[0] if clamp else None
    residual = style.residual(dictionary, decoder.alpha if alpha is None else alpha, codes)
    return decoder.stylize(image, residual, dictionary.encoder, report)
