"""The paper's comparison grids, with one row per artist. Images are chosen by position, not by quality."""

import textwrap
from collections.abc import Sequence
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

from interp.evaluation.methods import TransferMethod
from interp.evaluation.names import remove_accents
from interp.evaluation.protocol import EvaluationProtocol
from interp.styles.image_io import load_image
from interp.workspace.evaluations import EvaluationInputs
from sae.images import crop_centre_square

MAX_GRID_ROWS = 24
_CELL_SIZE, _GAP, _LABEL_WIDTH, _HEADER_HEIGHT = 224, 6, 150, 48
_EXAMPLE_COUNT = 3


def build_comparison_grid(
    protocol: EvaluationProtocol,
    inputs: EvaluationInputs,
    methods: Sequence[TransferMethod],
    *,
    include_reference: bool,
) -> Image.Image:
    """Return `methods` side by side: Figure 6, or Figure 4 without `include_reference`. Rows cycle through contents."""
    rows = {}
    for index, artist in enumerate(protocol.artists[:MAX_GRID_ROWS]):
        content = protocol.contents[index % len(protocol.contents)]
        reference_files = [inputs.get_reference_path(artist.folder, artist.references[0])] if include_reference else []
        outputs = [method.images[artist.folder, content][0] for method in methods]
        rows[artist.name] = [*reference_files, inputs.get_content_path(content), *outputs]
    input_headings = ["Reference", "Content"] if include_reference else ["Content"]
    return _render_grid([*input_headings, *(method.name for method in methods)], rows)


def build_example_grid(protocol: EvaluationProtocol, inputs: EvaluationInputs, method: TransferMethod) -> Image.Image:
    """Return Figure 11: references, content images, and the outputs of `method`."""
    content_count = min(_EXAMPLE_COUNT, len(protocol.contents))
    rows = {}
    for index, artist in enumerate(protocol.artists[:MAX_GRID_ROWS]):
        contents = [
            protocol.contents[(index * content_count + offset) % len(protocol.contents)]
            for offset in range(content_count)
        ]
        rows[artist.name] = [
            *(inputs.get_reference_path(artist.folder, file) for file in artist.references[:_EXAMPLE_COUNT]),
            *map(inputs.get_content_path, contents),
            *(method.images[artist.folder, content][0] for content in contents),
        ]
    return _render_grid(
        ["Reference"] * _EXAMPLE_COUNT + ["Content"] * content_count + ["Stylised"] * content_count, rows
    )


def _render_grid(headings: Sequence[str], rows: dict[str, list[Path]]) -> Image.Image:
    cell_stride = _CELL_SIZE + _GAP
    grid = Image.new(
        "RGB", (_LABEL_WIDTH + len(headings) * cell_stride, _HEADER_HEIGHT + len(rows) * cell_stride), "white"
    )
    canvas, font = ImageDraw.Draw(grid), ImageFont.load_default(17)

    def draw_label(text: str, x: float, y: float, line_width: int, max_lines: int) -> None:
        # Pillow's own font has no accented letters.
        wrapped_text = textwrap.fill(remove_accents(text), line_width, max_lines=max_lines, placeholder="...")
        canvas.multiline_text((x, y), wrapped_text, "black", font, anchor="mm", align="center")

    for column, heading in enumerate(headings):
        draw_label(heading, _LABEL_WIDTH + column * cell_stride + _CELL_SIZE / 2, _HEADER_HEIGHT / 2, 22, 2)
    for row, (name, files) in enumerate(rows.items()):
        top = _HEADER_HEIGHT + row * cell_stride
        draw_label(name, _LABEL_WIDTH / 2, top + _CELL_SIZE / 2, 14, 6)
        for column, file in enumerate(files):
            grid.paste(
                crop_centre_square(load_image(file, _CELL_SIZE), _CELL_SIZE), (_LABEL_WIDTH + column * cell_stride, top)
            )
    return grid
