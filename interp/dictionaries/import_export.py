"""The `sae import` and `sae export` jobs."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from interp.dictionaries import bundles
from interp.dictionaries.splits import Splits
from interp.dictionaries.training import (
    describe_dictionary,
    format_switch_hint,
    measure_dictionary,
    set_initial_dictionary,
)
from interp.progress import Outcome
from interp.runtime.context import Context
from interp.text import format_count
from interp.workspace.bundles import Bundle
from interp.workspace.dictionaries import DictionaryRecord
from interp.workspace.outputs import check_outputs, compute_digest, is_unedited_output, record_output
from sae import metrics
from sae.errors import UserError
from sae.formats.file_lookup import is_hub_id

EXPORT_FORMATS = ("bundle", "saelens")


def import_bundle(context: Context, bundle: Bundle) -> Outcome:
    """Add the dictionary of `bundle`, and report its fit to the workspace's images."""
    dictionary_store, manifest = bundles.unpack_bundle(context, bundle), context.store.read_manifest()
    details = {"id": dictionary_store.id, "origin": "bundle", "concepts": dictionary_store.record.concepts}
    message = f"Dictionary {dictionary_store.id} has {format_count(dictionary_store.record.concepts, 'concept')}."
    if manifest.n_images > 1:
        # Nothing was fitted to these images, so all of them are held out.
        test_embeddings = next(Splits(context.store, manifest, {}).sample_embeddings(manifest.n_images))
        fit_metrics = metrics.compute_fit_metrics(dictionary_store.dictionary, test_embeddings, context.settings.device)
        details |= fit_metrics
        message += (
            f" On {format_count(len(test_embeddings), 'image')} of this workspace: R² {fit_metrics['r2']:.3f}, L0 "
            f"{fit_metrics['l0']:.1f}."
        )
    message += f"\n  {bundles.describe_contents(bundle)}"
    return Outcome("import", message + format_switch_hint(context, dictionary_store), details)


def import_foreign_dictionary(context: Context, source: str, space: str | None, **options: Any) -> Outcome:
    """Import another library's dictionary from `source`, a path or hub id.

    `space` must name the workspace's embedding space. `options` are passed to `read_foreign`.
    """
    from sae.formats.reading import read_foreign
    from sae.training.calibration import calibrate

    if not Path(source).expanduser().exists() and not is_hub_id(source):
        raise UserError(f"{source} does not exist. Give a bundle, a directory, a weights file or a Hugging Face id.")
    manifest = context.store.read_manifest()
    if manifest.space is None or manifest.n_images < 2:
        raise UserError("An imported dictionary is measured on the workspace's images. Run `louvre add` first.")
    if manifest.space.normalised and space != manifest.space.id:
        raise UserError(
            "This workspace's embeddings have unit length, and a dictionary of raw ones would misread them. "
            f"If it was trained on unit-length embeddings of {manifest.space.model}, add --space {manifest.space.id}."
        )
    if space not in (manifest.space.model, manifest.space.id):
        cause = f"The dictionary is for {space}" if space else "Its files do not say which embeddings it is for"
        raise UserError(
            f"{cause}, and this workspace contains {manifest.space}. "
            f"If it was trained on exactly those, add --space {manifest.space.model}."
        )
    foreign_dictionary = read_foreign(source, manifest.space, **options)
    dictionary, notes = foreign_dictionary.dictionary, list(foreign_dictionary.notes)
    splits = Splits(context.store, manifest, {})
    if foreign_dictionary.threshold_lost:
        if not foreign_dictionary.k:
            raise UserError(
                f"These {foreign_dictionary.format} files contain no threshold and no k. Give --k, the L0 it had."
            )
        dictionary = calibrate(
            dictionary, splits.read_split("calibration"), foreign_dictionary.k, context.settings.device
        )
        notes.append(
            f"The files hold no threshold, so one was calibrated to k = {foreign_dictionary.k} on this workspace."
        )
    dictionary = dictionary.with_unit_rows()
    dictionary_store = context.store.get_dictionary_store(dictionary.id)
    with dictionary_store.lock_artefact("import"):
        if not dictionary_store.exists():
            record = DictionaryRecord(
                concepts=dictionary.concept_count,
                origin=foreign_dictionary.format,
                shards=list(manifest.shards),
                metrics=measure_dictionary(context, dictionary, splits),
            )
            dictionary_store.write_dictionary(dictionary, record)
        elif not dictionary_store.has_weights():
            dictionary_store.write_dictionary(dictionary, dictionary_store.record)
    set_initial_dictionary(context, dictionary_store)
    message = "\n  ".join([describe_dictionary(dictionary_store), *notes]) + format_switch_hint(
        context, dictionary_store
    )
    return Outcome(
        "import", message, dictionary_store.get_summary() | {"threshold_calibrated": foreign_dictionary.threshold_lost}
    )


def check_export_options(path: Path, format: str, *, thumbnails: bool, force: bool) -> None:
    """Raise `UserError` unless `format` is known, `thumbnails` applies to it, and `path` may be replaced."""
    if format not in EXPORT_FORMATS:
        raise UserError(f"There is no format {format!r}. Choose from {', '.join(EXPORT_FORMATS)}.")
    if thumbnails and format != "bundle":
        raise UserError("Only a bundle contains thumbnails. Leave out --thumbnails.")
    if path.is_file():
        raise UserError(f"{path} is a file. Give -o a directory.")
    check_outputs([path], force=force)


def _check_replaceable_directory(path: Path, new_directory: Path, *, force: bool) -> None:
    """Raise `UserError` unless `new_directory` may replace `path`. Even `force` deletes no unrelated entry."""
    check_outputs([path], force=force)
    unrelated_names = sorted(entry.name for entry in path.iterdir() if not (new_directory / entry.name).exists())
    if unrelated_names and not is_unedited_output(path):
        raise UserError(
            f"{path} contains {unrelated_names[0]}, which is not part of this export. "
            "Move it, or give -o another directory."
        )


def export_dictionary(context: Context, path: Path, format: str, *, thumbnails: bool, force: bool) -> Outcome:
    """Write the selected dictionary to the directory `path` in `format`, atomically."""
    dictionary_store = context.get_dictionary_store()
    path.parent.mkdir(parents=True, exist_ok=True)
    # Write beside `path` and rename, so that a failure leaves no partial export to block a retry.
    with TemporaryDirectory(dir=path.parent, prefix=".draft-") as temporary_directory:
        temporary_path = Path(temporary_directory) / "export"
        temporary_path.mkdir()
        if format == "bundle":
            bundles.pack_bundle(context, temporary_path, thumbnails=thumbnails)
        else:
            from sae.formats.saelens import write_saelens

            write_saelens(dictionary_store.dictionary.without_local_path(), temporary_path)
        record_output(path, compute_digest(temporary_path))
        if path.exists():
            _check_replaceable_directory(path, temporary_path, force=force)
            path.rename(temporary_path.with_name("replaced"))
        temporary_path.rename(path)
    message = f"Dictionary {dictionary_store.id} written to {path} ({format})."
    if format == "bundle":
        message += f"\n  {bundles.describe_contents(Bundle(path))}"
    return Outcome("export", message, {"id": dictionary_store.id, "path": str(path)})
