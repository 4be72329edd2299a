"""The jobs that steer images: a single image, the `stylize` job on files, and a concept's strength sweep."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import numpy as np
from PIL import Image

from interp.corpus.directory_scan import identify_file
from interp.progress import Outcome
from interp.prototypes import get_cached_decoder, get_cached_dictionary
from interp.runtime.context import Context
from interp.styles.image_io import (
    ImageInput,
    is_up_to_date,
    list_image_files,
    load_image,
    read_request_hash,
    validate_output_path,
    write_image,
)
from interp.text import format_count
from interp.workspace.atomic_files import hash_values
from interp.workspace.paths import to_file_stem
from sae.errors import UserError
from steering import transfer
from steering.decoders import check_spaces
from steering.sphere import render_sphere
from steering.styles import StyleProfile

_PROGRESS_STEPS = 100


@dataclass(frozen=True)
class SteeringConfig:
    """A style, and the parameters with which it is applied."""

    style: StyleProfile
    alpha: float | None
    size: int
    clamp: bool = False

    def __post_init__(self) -> None:
        transfer.check_size(self.size)

    def steer_image(
        self, context: Context, image: Image.Image, report_progress: Callable[[float], None]
    ) -> Image.Image:
        models = get_cached_decoder(context), context.encoder, get_cached_dictionary(context)
        content = transfer.resize_long_side(image, self.size)
        return transfer.steer(*models, content, self.style, self.alpha, clamp=self.clamp, report=report_progress)

    def compute_request_hash(self, context: Context, file: Path) -> str:
        """Return the hash of `file`'s contents, the style and the parameters, which identifies the output."""
        weights = sorted(self.style.weights.items())
        parameters = (context.settings.decoder, self.alpha, self.size, self.clamp)
        return hash_values(identify_file(file), self.style.dictionary, weights, parameters)


def steer_with_configs(
    context: Context, image_input: ImageInput, configs: Sequence[SteeringConfig]
) -> list[Image.Image]:
    """Return `image_input` steered with each of `configs`."""
    image = load_image(image_input, max(config.size for config in configs))
    images: list[Image.Image] = []
    with context.progress.task("Steering", _PROGRESS_STEPS) as report_progress:
        for config in configs:
            images.append(
                config.steer_image(
                    context,
                    image,
                    lambda fraction: report_progress(int(_PROGRESS_STEPS * (len(images) + fraction) / len(configs))),
                )
            )
    return images


def render_sphere_sweep(context: Context, style: StyleProfile, alphas: Sequence[float]) -> list[Image.Image]:
    """Return the prototype sphere steered toward `style` at each of `alphas`."""
    decoder, dictionary = get_cached_decoder(context), get_cached_dictionary(context)
    check_spaces(decoder, context.encoder, dictionary)
    residuals, images = np.stack([style.residual(dictionary, alpha) for alpha in alphas]), []
    with context.progress.task("Steering", len(alphas)) as report_progress:
        for start in range(0, len(alphas), decoder.batch_size):
            images += decoder.decode(render_sphere, residuals[start : start + decoder.batch_size], dictionary.encoder)
            report_progress(len(images))
    return images


def stylize_files(
    context: Context, source: Path, output: Path | None, config: SteeringConfig, *, redo: bool, force: bool
) -> Outcome:
    """Steer the file or directory `source` into `output`, skipping up-to-date results unless `redo`."""
    if not source.exists():
        raise UserError(f"There is no image or directory {source}.")
    output, targets = _resolve_output_paths(source, output, to_file_stem(config.style.name), context.progress.say)
    input_inodes = {(stat_result.st_dev, stat_result.st_ino) for stat_result in map(Path.stat, targets)}
    for target in targets.values():
        validate_output_path(context.store, target)
        if target.exists() and (target.stat().st_dev, target.stat().st_ino) in input_inodes:
            raise UserError(f"{target} is an input, and those are never replaced. Give -o another path.")
    request_hashes = {file: config.compute_request_hash(context, file) for file in targets}
    # Conflicts with existing files are detected before any image is processed.
    pending_files = [
        file for file in targets if not is_up_to_date(targets[file], request_hashes[file], redo=redo, force=force)
    ]
    skip_reasons: dict[str, str] = {}
    with context.progress.task("Stylising", len(pending_files)) as report_progress:
        for completed_count, file in enumerate(pending_files, 1):
            try:
                image = load_image(file, config.size)
            except UserError as error:
                if not source.is_dir():
                    raise
                skip_reasons[str(file)] = str(error)
                context.progress.say(f"{error} It is left out.")
            else:
                write_image(
                    targets[file],
                    config.steer_image(context, image, lambda fraction: None),
                    request_hashes[file],
                    force=force,
                )
            report_progress(completed_count)
    if len(skip_reasons) == len(targets):
        raise UserError(f"No image in {source} could be read. Give another directory.")
    files = [str(target) for file, target in targets.items() if str(file) not in skip_reasons]
    new_count = len(pending_files) - len(skip_reasons)
    message = (
        f"{format_count(len(files), 'image')} in the style of {config.style.name}, {new_count:,} of them new: {output}"
    )
    details = {"output": str(output), "files": files, "stylised": new_count, "skipped": skip_reasons}
    return Outcome("stylize", message + (f" ({len(skip_reasons):,} unreadable)" if skip_reasons else ""), details)


def _resolve_output_paths(
    source: Path, output: Path | None, style_name: str, log_message: Callable[[str], None]
) -> tuple[Path, dict[Path, Path]]:
    """Return the output file or directory, and the output path of each input file under `source`."""
    if not source.is_dir():
        name = f"{source.stem}-{style_name}.png"
        output = (output or Path()) / name if output is None or output.is_dir() or not output.suffix else output
        return output, {source: output}
    output = output or Path(f"{source.resolve().name}-{style_name}")
    if output.is_file():
        raise UserError(f"{output} is a file. Give -o a directory when the source is a directory.")
    if source.resolve().is_relative_to(output.resolve()):
        raise UserError(f"{output} holds the inputs. Give -o another directory.")
    files = list_image_files(source, log_message)
    if output.resolve().is_relative_to(source.resolve()):
        paths_in_output = {path for path, file in files.items() if file.resolve().is_relative_to(output.resolve())}
        if any(read_request_hash(files[path]) is None for path in paths_in_output):
            raise UserError(f"{output} holds some of the inputs. Give -o another directory.")
        files = {path: file for path, file in files.items() if path not in paths_in_output}
    # a.jpg and a.png would both become a.png, so colliding names keep their suffixes.
    names = {path: str(PurePosixPath(path).with_suffix(".png")) for path in files}
    name_counts = Counter(name.casefold() for name in [*names.values(), *(f"{path}.png" for path in files)])
    targets = {
        files[path]: name if name_counts[name.casefold()] == 1 else f"{path}.png" for path, name in names.items()
    }
    return output, {file: output / name for file, name in targets.items()}
