"""The ArtBench protocol: the artists, their reference and held-out works, and the content images.

It is selected once and copied into the evaluation's directory, so that methods run at different times get the same
inputs.
"""

import io
from collections.abc import Iterator
from pathlib import Path

import pandas as pd
from PIL import Image
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from interp.corpus.directory_scan import is_image
from interp.corpus.original_images import get_image_uris, read_originals
from interp.corpus.records import read_usable_records
from interp.evaluation.content_images import select_content_images, shuffle_names, write_captions
from interp.evaluation.names import format_artist_name, make_unique_names
from interp.exemplars.image_lookup import ImageLookup
from interp.profiles.selectors import ARTIST_PRECEDENCE, UnknownGroupError, resolve_group
from interp.runtime.context import Context
from interp.styles.image_io import load_image
from interp.tabular.tables import escape_formulas
from interp.text import format_count
from interp.workspace.evaluations import EvaluationInputs, EvaluationStore
from interp.workspace.store import Store
from sae.errors import LouvreError, UserError
from sae.images import read_image

PAPER_WORK_COUNT = 50
MIN_WORK_COUNT = 10
HELD_OUT_FRACTION = 0.2
DEFAULT_IMAGE_SIZE = 512


class EvaluationDesign(BaseModel):
    """The options that select the inputs.

    None means the default in a new evaluation, and any value in an existing one.
    """

    model_config = ConfigDict(extra="forbid", frozen=True)

    artist: tuple[str, ...] | None = None
    n_artists: int | None = Field(default=None, ge=1)
    works: int | None = Field(default=None, ge=MIN_WORK_COUNT)
    content: str | None = None
    n_content: int | None = Field(default=None, ge=1)
    size: int | None = Field(default=None, ge=64, le=2048)
    seed: int | None = Field(default=None, ge=0)


class Artist(BaseModel):
    name: str
    folder: str = Field(pattern=r"^[\w-]+$")
    references: list[str]
    held_out: list[str]
    """File names."""

    @property
    def prompt(self) -> str:
        return f"A painting in {format_artist_name(self.name)} signature style."


class EvaluationProtocol(BaseModel):
    design: EvaluationDesign
    artists: list[Artist]
    contents: list[str]

    def iterate_pairs(self) -> Iterator[tuple[Artist, str]]:
        return ((artist, content) for artist in self.artists for content in self.contents)

    def __str__(self) -> str:
        reference_count, held_out_count = len(self.artists[0].references), len(self.artists[0].held_out)
        paper_note = "" if reference_count + held_out_count == PAPER_WORK_COUNT else "; the paper has 40 and 10"
        return (
            f"{format_count(len(self.artists), 'artist')} ({reference_count} works to build a style and "
            f"{held_out_count} to test it{paper_note}) on {format_count(len(self.contents), 'content image')}"
        )


def validate_design(**options: object) -> EvaluationDesign:
    """Return `options` as a design. Raises a `UserError` that names the flag of the first invalid option."""
    try:
        return EvaluationDesign.model_validate(options)
    except ValidationError as error:
        first_error = error.errors()[0]
        raise UserError(
            f"{_format_flag(str(first_error['loc'][0]))}: {first_error['msg'].replace('Input', 'it')}."
        ) from error


def load_or_create_protocol(
    context: Context, evaluation_store: EvaluationStore, design: EvaluationDesign
) -> EvaluationProtocol:
    """Return the protocol of `evaluation_store`, first creating it from `design` and writing its inputs if needed.

    Raises `UserError` if `design` conflicts with the stored one.
    """
    if not evaluation_store.inputs.protocol_path.exists():
        with evaluation_store.write_inputs_atomically() as temporary_inputs:
            _create_protocol(context, temporary_inputs, design)
    try:
        protocol = EvaluationProtocol.model_validate_json(evaluation_store.inputs.protocol_path.read_bytes())
    except ValidationError as error:
        raise LouvreError(
            f"{evaluation_store.inputs.protocol_path} is damaged. Restore it, or give -o a new directory."
        ) from error
    for option, option_value in design.model_dump(exclude_none=True).items():
        if option_value != getattr(protocol.design, option):
            raise UserError(
                f"The inputs in {evaluation_store.root} were chosen with another {_format_flag(option)}. "
                "Omit it to reuse them, or give -o a new directory."
            )
    return protocol


def _format_flag(option: str) -> str:
    return "--" + option.replace("_", "-")


def _create_protocol(context: Context, inputs: EvaluationInputs, design: EvaluationDesign) -> None:
    store, manifest = context.store, context.store.read_manifest()
    seed, size = design.seed or 0, design.size or DEFAULT_IMAGE_SIZE
    records = read_usable_records(store, manifest)
    records = records.assign(file=get_image_uris(store, records))
    works = _select_works(records[records.kind == "artwork"], ImageLookup(store, manifest), design, seed)
    contents = select_content_images(records, design.content, design.n_content, seed)
    artists = _copy_works(context, inputs, works)
    names = make_unique_names(Path(content.file).stem for content in contents)
    if design.content:
        images = ((index, load_image(content.file, size)) for index, content in enumerate(contents))
    else:
        content_records = (
            records.drop_duplicates("image_id").set_index("image_id").loc[[content.image_id for content in contents]]
        )
        images = (
            (index, read_image(image_bytes, size))
            for index, image_bytes in _read_required_originals(store, content_records.reset_index())
        )
    for index, image in images:
        _copy_content(image, inputs.get_content_path(names[index]), size)
    write_captions(inputs, {name: content.caption for name, content in zip(names, contents, strict=True)})
    artist_table = pd.DataFrame(
        [{"folder": artist.folder, "artist": artist.name, "prompt": artist.prompt} for artist in artists]
    )
    escape_formulas(artist_table).to_csv(inputs.artists_path, index=False)
    work_count = len(artists[0].references) + len(artists[0].held_out)
    resolved_options = {
        "n_artists": len(artists),
        "works": work_count,
        "n_content": len(names),
        "size": size,
        "seed": seed,
    }
    protocol = EvaluationProtocol(design=design.model_copy(update=resolved_options), artists=artists, contents=names)
    inputs.protocol_path.write_text(protocol.model_dump_json(indent=1), encoding="utf-8")


def _select_works(
    artworks: pd.DataFrame, image_lookup: ImageLookup, design: EvaluationDesign, seed: int
) -> dict[str, pd.DataFrame]:
    """Return equally many `artworks` per artist, ordered by `seed`, without near-duplicates."""
    if artworks.empty:
        raise UserError("This workspace has no artworks. Add a directory for each artist, with --kind artwork.")
    names = _resolve_artists(artworks, design.artist) if design.artist else artworks.group.unique().tolist()
    works_by_artist = {}
    for name, rows in artworks[artworks.group.isin(names)].groupby("group"):
        rows = rows.drop_duplicates("image_id").set_index("image_id")
        works_by_artist[name] = rows.loc[
            image_lookup.select_distinct_ids(shuffle_names(rows.index, seed), design.works or PAPER_WORK_COUNT)
        ]
    sizes = sorted((len(rows) for rows in works_by_artist.values()), reverse=True)
    work_count = design.works or PAPER_WORK_COUNT
    if not design.works and sizes[:2][-1] < PAPER_WORK_COUNT:
        # Too few works for the paper's protocol: use the median count, or the minimum among named artists.
        work_count = max(MIN_WORK_COUNT, sizes[-1] if design.artist else sizes[len(sizes) // 2])
    eligible_names = [name for name in shuffle_names(works_by_artist, seed) if len(works_by_artist[name]) >= work_count]
    if not eligible_names or (design.artist and len(eligible_names) < len(works_by_artist)):
        name = (min if design.artist else max)(works_by_artist, key=lambda name: len(works_by_artist[name]))
        available_count = len(works_by_artist[name])
        error_hint = (
            f"Give --works {available_count}."
            if available_count >= MIN_WORK_COUNT
            else "Add more works, or choose other artists."
        )
        artist_description = name if design.artist else f"{name}, the artist with most,"
        raise UserError(
            f"{artist_description} has {format_count(available_count, 'distinct work')}, and {work_count} are needed. "
            f"{error_hint}"
        )
    if design.n_artists and design.n_artists > len(eligible_names):
        raise UserError(
            f"There are only {format_count(len(eligible_names), 'artist')} with {work_count} works. Lower --n-artists."
        )
    return {name: works_by_artist[name][:work_count] for name in sorted(eligible_names[: design.n_artists])}


def _resolve_artists(artworks: pd.DataFrame, selectors: tuple[str, ...]) -> list[str]:
    """Return the artists that `selectors` name. A movement or a directory names every artist with a work in it."""
    names = []
    for selector in selectors:
        try:
            names += resolve_group(artworks, selector, ARTIST_PRECEDENCE).records.group.unique().tolist()
        except UnknownGroupError as error:
            example_hint = f"Use a group's name, such as {artworks.group.iloc[0]!r}."
            hint = f"Did you mean {error.suggestion}?" if error.suggestion else example_hint
            raise UserError(f"There is no artist {selector!r} here. {hint}") from error
    return names


def _read_required_originals(store: Store, records: pd.DataFrame) -> Iterator[tuple[int, bytes]]:
    for index, image_bytes in read_originals(store, records):
        if image_bytes is None:
            file = records.file.iloc[index]
            raise UserError(f"{file} is missing or has changed. Restore it, or run `louvre add` on its directory.")
        yield index, image_bytes


def _copy_works(context: Context, inputs: EvaluationInputs, works: dict[str, pd.DataFrame]) -> list[Artist]:
    """Copy `works` into `inputs` in one pass, since each read of a compressed archive starts from its beginning."""
    rows, directory_names = pd.concat(works.values()).reset_index(), list(make_unique_names(works))
    work_count = len(rows) // len(works)
    reference_count, files = work_count - round(HELD_OUT_FRACTION * work_count), [""] * len(rows)
    with context.progress.task("Copying works", len(rows)) as report_progress:
        for completed_count, (index, image_bytes) in enumerate(_read_required_originals(context.store, rows), 1):
            path = rows.path.iloc[index]
            # A row of a Parquet file has no name.
            suffix = Path(path).suffix if is_image(path) else f".{Image.open(io.BytesIO(image_bytes)).format}"
            files[index] = f"{rows.image_id.iloc[index][:12]}{suffix.lower()}"
            artist, rank = divmod(index, work_count)
            target = (inputs.get_reference_path if rank < reference_count else inputs.get_held_out_path)(
                directory_names[artist], files[index]
            )
            target.parent.mkdir(parents=True, exist_ok=True)
            target.write_bytes(image_bytes)
            report_progress(completed_count)
    files_by_artist = [files[start : start + work_count] for start in range(0, len(files), work_count)]
    return [
        Artist(
            name=name,
            folder=directory_name,
            references=artist_files[:reference_count],
            held_out=artist_files[reference_count:],
        )
        for name, directory_name, artist_files in zip(works, directory_names, files_by_artist, strict=True)
    ]


def _copy_content(image: Image.Image, target: Path, size: int) -> None:
    """Save `image` to `target` at its final `size` and orientation, so that all methods read the same pixels."""
    from steering.transfer import resize_long_side  # Deferred so that validation errors do not import torch.

    target.parent.mkdir(parents=True, exist_ok=True)
    resize_long_side(image, size).save(target)
