"""Whether photographs move toward their target artist: `python benchmarks/transfer.py WORKSPACE OUTPUT [FLAGS]`.

Runs `louvre evaluate`, with any further flags, beside two methods that it makes from the evaluation's inputs:

- Wrong artist: the stylised images, each assigned to another artist. Its advantage should be about 0.
- Colour only: the photograph with the mean and standard deviation of the references' L*a*b* colours.

The judge would reward a pasted painting, so it also reports how much of each photograph is preserved.
"""

import shutil
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
from PIL import Image
from skimage.color import lab2rgb, rgb2lab

from sae.images import crop_centre_square, read_image


def write_colour_control(input_directory: Path, output_directory: Path) -> None:
    warnings.filterwarnings("ignore", "Conversion from CIE-LAB")  # Colours beyond sRGB are clipped, as they should be.
    contents = {file.name: rgb2lab(read_image(file)) for file in (input_directory / "content").glob("*.png")}
    for artist in (input_directory / "references").iterdir():
        references = np.stack(
            [rgb2lab(crop_centre_square(read_image(file, 64), 64)) for file in sorted(artist.iterdir())]
        )
        mean, std = references.mean((0, 1, 2)), references.std((1, 2)).mean(0)
        (output_directory / artist.name).mkdir(parents=True, exist_ok=True)
        for name, colours in contents.items():
            matched_colours = (colours - colours.mean((0, 1))) / (colours.std((0, 1)) + 1e-3) * std + mean
            Image.fromarray((255 * lab2rgb(matched_colours)).round().astype(np.uint8)).save(
                output_directory / artist.name / name
            )


def write_wrong_artist_control(stylized_directory: Path, output_directory: Path) -> None:
    artists = np.random.default_rng(0).permutation(sorted(path.name for path in stylized_directory.iterdir()))
    for source, target in zip(artists, np.roll(artists, 1), strict=True):
        shutil.copytree(stylized_directory / source, output_directory / target, dirs_exist_ok=True)


def report_content(input_directory: Path, stylized_directory: Path) -> None:
    """Print each image's brightness correlation at 64 px with its source photograph and the closest other."""

    def read_brightness(file: Path) -> np.ndarray:
        return np.ravel(read_image(file).convert("L").resize((64, 64), Image.Resampling.BOX))

    contents = {file.name: read_brightness(file) for file in (input_directory / "content").glob("*.png")}
    source_scores, other_scores = [], []
    for file in stylized_directory.glob("*/*.png"):
        correlations = dict(zip(contents, np.corrcoef([read_brightness(file), *contents.values()])[0, 1:], strict=True))
        source_scores.append(correlations.pop(file.name))
        other_scores += correlations.values()
    print(
        f"Correlation with the own photograph: median {np.median(source_scores):.2f}, least {min(source_scores):.2f}",
        end="; ",
    )
    print(f"with another: at most {max(other_scores, default=np.nan):.2f}")


def main(workspace: str, output: str, *flags: str) -> None:
    louvre = Path(sys.executable).with_name("louvre")
    command, root = [str(louvre), "evaluate", "-w", workspace, "-o", output, *flags], Path(output)
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    stylized_directory, *other_directories = (root / "images").iterdir()
    if other_directories:
        sys.exit(f"{output} contains images from several settings. Pass a new directory as OUTPUT.")
    write_colour_control(root / "inputs", root / "colour-only")
    write_wrong_artist_control(stylized_directory, root / "wrong-artist")
    controls = ["--method", f"Colour only={root / 'colour-only'}", "--method", f"Wrong artist={root / 'wrong-artist'}"]
    subprocess.run(command + controls, check=True)
    report_content(root / "inputs", stylized_directory)


if __name__ == "__main__":
    main(*sys.argv[1:])
