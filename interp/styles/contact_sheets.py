"""The contact sheet of strength sweeps: a row per concept and a column per strength."""

import unicodedata
from collections.abc import Sequence

from PIL import Image, ImageDraw, ImageFont

_PADDING, _LINE_HEIGHT = 8, 26


def render_contact_sheet(rows: Sequence[tuple[str, Sequence[Image.Image]]], alphas: Sequence[float]) -> Image.Image:
    """Return the sheet. Each of `rows` is a caption and an image for each of `alphas`."""
    width, height = rows[0][1][0].size
    column_width, row_height = width + _PADDING, height + _LINE_HEIGHT + _PADDING
    sheet = Image.new("RGB", (_PADDING + len(alphas) * column_width, _LINE_HEIGHT + len(rows) * row_height), "white")
    drawing_context, font = ImageDraw.Draw(sheet), ImageFont.load_default(15)
    for column, alpha in enumerate(alphas):
        heading = f"alpha {alpha:g}" if alpha else "unsteered"
        drawing_context.text(
            (_PADDING + column * column_width + width // 2, _LINE_HEIGHT - 5), heading, "dimgrey", font, "ms"
        )
    for row, (caption, images) in enumerate(rows):
        top = 2 * _LINE_HEIGHT + row * row_height
        drawing_context.text((_PADDING, top - 7), _to_ascii(caption), "black", font, "ls")
        for column, image in enumerate(images):
            sheet.paste(image, (_PADDING + column * column_width, top))
    return sheet


def _to_ascii(text: str) -> str:
    """Return `text` as one line of ASCII, the only characters that Pillow's default font has."""
    ascii_text = unicodedata.normalize("NFKD", text.replace(" ·", ",")).encode("ascii", "ignore").decode()
    return " ".join(ascii_text.split())
