"""The decoder protocol: from an image and a change to its embedding to a new image."""

from collections.abc import Callable
from typing import Literal, Protocol, get_args

import numpy as np
from PIL import Image

from sae.dictionary import Dictionary
from sae.encoders import Encoder
from sae.errors import UserError
from sae.space import Space
from steering.inversion.decoder import InversionDecoder
from steering.scenes import Scene

DecoderName = Literal["inversion", "kandinsky", "kandinsky-img2img"]


class Decoder(Protocol):
    space: Space
    """The embedding space that it accepts."""
    batch_size: int
    """The number of residuals to decode per call."""
    alpha: float
    """The default multiple of a style profile's residual, at the paper's S of 5."""

    def decode(self, scene: Scene, residuals: np.ndarray, readout: np.ndarray) -> list[Image.Image]:
        """Return, for each row of `residuals` (n, dim) independently, `scene` with its embedding moved by that row.

        The rows of `readout` (any, dim) are meaningful directions, such as a dictionary's encoder. They guide an
        optimising decoder; a generative decoder ignores them.
        """
        ...

    def stylize(
        self, image: Image.Image, residual: np.ndarray, readout: np.ndarray, report: Callable[[float], None] = ...
    ) -> Image.Image:
        """Return the RGB `image` with its embedding moved by `residual` (dim,), at the same size.

        `report` is called with the completed fraction of the work.
        """
        ...


def load_decoder(name: str, encoder: Encoder, typical: np.ndarray | None = None) -> Decoder:
    """Return the decoder `name` for the embeddings of `encoder`, on the same device.

    `typical` is an average image's embedding, such as a dictionary's decoder bias. Only inversion uses it.
    """
    if name not in get_args(DecoderName):
        raise UserError(f"There is no decoder {name!r}. Use inversion or kandinsky, or kandinsky-img2img.")
    if name == "inversion":
        return InversionDecoder(encoder, typical)
    from steering.kandinsky import KandinskyDecoder  # Importing diffusers takes seconds.

    return KandinskyDecoder(encoder) if name == "kandinsky" else KandinskyDecoder(encoder, keep_layout=True)


def check_spaces(decoder: Decoder, encoder: Encoder, dictionary: Dictionary) -> None:
    """Raise `UserError` unless `decoder`, `encoder` and `dictionary` have one space.

    Equal dimensions do not suffice.
    """
    for role, space in (("decoder", decoder.space), ("encoder", encoder.space)):
        if space.id != dictionary.space.id:
            raise UserError(
                f"The dictionary was trained on {dictionary.space}, which is not the {role}'s space, {space}. "
                "Use the encoder that the dictionary was trained with."
            )
