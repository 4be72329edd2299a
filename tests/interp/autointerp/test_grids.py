from PIL import Image

from interp.autointerp.grids import render_evidence_grid

RED, GREEN, BLUE = (255, 0, 0), (0, 255, 0), (0, 0, 255)


def test_evidence_grid_with_mixed_sizes_fills_cells_in_order_beside_prototype():
    sizes = [(30, 20), (224, 400), (900, 224), (224, 224), (5, 50)]
    colours = [(50 * index, 0, 0) for index in range(5)]
    grid = render_evidence_grid(
        list(map(Image.new, ["RGB"] * 5, sizes, colours, strict=True)), Image.new("RGB", (64, 64), GREEN)
    )
    assert [grid.getpixel((230 * (index % 4) + 223, 230 * (index // 4))) for index in range(5)] == colours
    assert grid.getpixel((grid.width - 100, grid.height // 2)) == GREEN and grid.width > 5 * 224


def test_evidence_grid_with_wide_image_crops_centre():
    wide_image = Image.new("RGB", (672, 224), RED)
    wide_image.paste(BLUE, (224, 0, 448, 224))
    assert render_evidence_grid([wide_image], None).getcolors() == [(224 * 224, BLUE)]
