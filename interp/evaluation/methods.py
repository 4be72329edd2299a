"""Style transfer methods, each represented by one or more output images per artist and content image."""

from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from interp.corpus.directory_scan import find_images
from interp.evaluation.names import to_file_name
from interp.evaluation.protocol import EvaluationProtocol
from interp.workspace.evaluations import EvaluationInputs
from sae.errors import UserError

UNCHANGED_METHOD_NAME = "Unchanged content"


@dataclass(frozen=True)
class TransferMethod:
    name: str
    images: dict[tuple[str, str], list[Path]]
    """The output files by the artist's directory name and the content image's name."""
    metadata: dict[str, object] = field(default_factory=dict)
    """For a louvre method: its settings, profile sizes and timings."""


def build_unchanged_method(protocol: EvaluationProtocol, inputs: EvaluationInputs) -> TransferMethod:
    """Return the identity baseline, whose outputs are the content images."""
    return TransferMethod(
        UNCHANGED_METHOD_NAME,
        {(artist.folder, name): [inputs.get_content_path(name)] for artist, name in protocol.iterate_pairs()},
    )


def read_method(name: str, directory: Path, protocol: EvaluationProtocol) -> TransferMethod:
    """Read `ARTIST/CONTENT.png`, or all images in `ARTIST/CONTENT/`, under `directory`.

    A missing pair raises `UserError`, because the means would not be comparable.
    """
    if not directory.is_dir():
        raise UserError(
            f"There is no directory {directory}. Give --method {name}=DIR the directory of that method's images."
        )
    files_by_pair = defaultdict(list)
    files = find_images(directory).dropna(subset="file")
    for path, file in zip(map(PurePosixPath, files.path), files.file, strict=True):
        if len(path.parts) > 1:
            content = path.stem if len(path.parts) == 2 else path.parts[1]
            files_by_pair[to_file_name(path.parts[0]), to_file_name(content)].append(file)
    expected_pairs = [(artist.folder, content) for artist, content in protocol.iterate_pairs()]
    if missing_pairs := [pair for pair in expected_pairs if pair not in files_by_pair]:
        raise UserError(
            f"{name} lacks {len(missing_pairs):,} of its {len(expected_pairs):,} images, such as "
            f"{directory.joinpath(*missing_pairs[0])}.png. Every artist in the evaluation's inputs needs a directory "
            "there, with every content image."
        )
    return TransferMethod(name, {pair: files_by_pair[pair] for pair in expected_pairs})
