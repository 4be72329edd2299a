"""Packing a dictionary with its labels, prototypes and reference profiles, and unpacking it in another workspace."""

import itertools
import shlex
from pathlib import Path

import pandas as pd
from safetensors import SafetensorError

from interp.autointerp.label_resolution import LabelResolver, copy_tree_and_edits
from interp.corpus.sources.uris import get_source_uri
from interp.dictionaries.training import set_initial_dictionary
from interp.exemplars.importance import rank_by_importance, read_activation_scales
from interp.results.reader import Reader
from interp.runtime.context import Context
from interp.text import format_count
from interp.workspace.atomic_files import write_bytes
from interp.workspace.bundles import Bundle, BundleHeader
from interp.workspace.dictionaries import DictionaryStore
from interp.workspace.errors import CorruptFileError
from interp.workspace.labels import LabelEntry, strip_source_path
from interp.workspace.paths import get_control_path
from interp.workspace.scores import Score, ScoreStore, read_label_scores
from sae.errors import UserError, summarize_error
from sae.hub import hash_file
from sae.space import Space, strip_directory

THUMBNAILS_PER_CONCEPT = 6
_SOURCE_OPTIONS = ("kind", "group", "group_level", "group_column", "image_column", "catalog")


def pack_bundle(context: Context, path: Path, *, thumbnails: bool) -> None:
    """Write the selected dictionary as a bundle at `path`, with exemplar thumbnails if `thumbnails` is set."""
    dictionary_store, reader, bundle = context.get_dictionary_store(), Reader(context), Bundle(path)
    _copy_interpretation(dictionary_store, bundle)
    bundle.taxonomy.write(reader.taxonomy)
    bundle.bundle_statistics.write(read_activation_scales(dictionary_store))
    references = reader.profiles[reader.profiles.kind.isin(["artwork", "photo"])]
    bundle.bundle_profiles.write(references.drop(columns="bundled"))
    if thumbnails:
        rows = [
            (concept, thumbnail)
            for concept in rank_by_importance(dictionary_store).concept
            for thumbnail in map(reader.read_thumbnail, reader.top_images(concept, THUMBNAILS_PER_CONCEPT).image_id)
            if thumbnail
        ]
        bundle.bundle_thumbnails.write(pd.DataFrame(rows, columns=["concept", "thumbnail"]))
    # Source paths, shard names and request hashes are specific to this workspace.
    mixture = {strip_directory(name): weight for name, weight in dictionary_store.record.mixture.items()}
    bundle.write_dictionary(
        dictionary_store.dictionary.without_local_path(),
        dictionary_store.record.model_copy(update={"mixture": mixture, "shards": [], "requests": []}),
    )
    bundle.write_header(BundleHeader(preset=context.settings.preset, dictionary=dictionary_store.dictionary.id))


def validate_bundle(bundle: Bundle) -> BundleHeader:
    """Read every part of `bundle` and return its header, so that corruption is detected before any change."""
    try:
        header, dictionary = bundle.read_header(), bundle.dictionary
        if dictionary.id != header.dictionary or dictionary.concept_count != bundle.record.concepts:
            raise ValueError("the weights are not those that it was exported with")
        LabelResolver(bundle).resolve_labels()
        read_label_scores(bundle)
        bundle.bundle_profiles.read(["kind", "group", "cohort", "concept", "mean", "n_images"])
        read_activation_scales(bundle)
        for concept in bundle.get_rendered_concepts():
            bundle.get_prototype_path(concept).stat()
    except UserError:
        raise
    except (OSError, ValueError, KeyError, CorruptFileError, SafetensorError) as error:
        cause = summarize_error((error.__cause__ or error) if isinstance(error, CorruptFileError) else error)
        raise UserError(f"The bundle {bundle.path} is corrupt ({cause}). Copy or export it again.") from error
    return header


def unpack_bundle(context: Context, bundle: Bundle) -> DictionaryStore:
    """Add the dictionary of a validated `bundle`. An empty workspace adopts its embedding space."""
    store, dictionary = context.store, bundle.dictionary
    dictionary_store = store.get_dictionary_store(dictionary.id)
    if store.read_manifest().space is None:
        with store.lock_artefact("images"), store.update_manifest() as manifest:
            manifest.space = manifest.space or dictionary.space
    stored_space = context.space
    if stored_space and stored_space.id != dictionary.space.id and stored_space.library and dictionary.space.library:
        raise _make_reembedding_error(context, stored_space, bundle)
    context.require_space(dictionary.space)
    with dictionary_store.lock_artefact("import"), dictionary_store.lock_artefact("render stage"):
        _copy_interpretation(bundle, dictionary_store)
        # The workspace that trained the dictionary has its own statistics, and needs no bundled ones.
        if not dictionary_store.exists() or dictionary_store.record.origin == "bundle":
            for name in ("bundle_statistics", "bundle_profiles", "bundle_thumbnails"):
                if (table := getattr(bundle, name)).exists():
                    getattr(dictionary_store, name).write(table.read(), hash_file(table.path))
        if not dictionary_store.exists():
            dictionary_store.write_dictionary(dictionary, bundle.record.model_copy(update={"origin": "bundle"}))
        elif not dictionary_store.has_weights():
            dictionary_store.write_dictionary(dictionary, dictionary_store.record)
    set_initial_dictionary(context, dictionary_store)
    return dictionary_store


def describe_contents(bundle: Bundle) -> str:
    """Return a sentence with the label and reference group counts of `bundle`, on which an audit depends."""
    label_count, concept_count = len(bundle.label_store.get_best_labels()), bundle.record.concepts
    group_kinds = bundle.bundle_profiles.read(["kind", "group"]).drop_duplicates()["kind"]
    references = " and ".join(
        format_count(group_kinds.eq(kind).sum(), f"{kind} group") for kind in ("artwork", "photo")
    )
    text = (
        f"The bundle has labels for {label_count:,} of {format_count(concept_count, 'concept')}, and {references} as "
        "references."
    )
    if label_count < concept_count:
        text += " Audits use the labelled concepts, and the rest are best labelled where the bundle is exported."
    return text


def _make_reembedding_error(context: Context, stored_space: Space, bundle: Bundle) -> UserError:
    """Return the error for a `bundle` of another space than `stored_space`.

    It lists the commands in order, because adding the images before importing the bundle would fail in the same way.
    """
    store, bundle_space = context.store, bundle.dictionary.space
    new_workspace = next(path for suffix in itertools.count(2) if not (path := Path(f"{store.root}-{suffix}")).exists())
    commands = [["sae", "import", str(bundle.path)]]
    for name, source in store.read_manifest().sources.items():
        options = {option: getattr(source, option) for option in _SOURCE_OPTIONS}
        options["catalog"] = source.catalog and get_source_uri(store, source.catalog)
        # A bundle omits the path of a local encoder.
        options["encoder"] = (
            stored_space.model
            if stored_space.weights == bundle_space.weights and stored_space.model != bundle_space.model
            else None
        )
        flags = [
            f"--{option.replace('_', '-')}={option_value}"
            for option, option_value in options.items()
            if option_value is not None
        ]
        if source.match_names:
            flags.append("--match-names")
        commands.append(["add", get_source_uri(store, name), *flags])
    bundle_description = "other weights under the same name" if str(bundle_space) == str(stored_space) else bundle_space
    return UserError(
        f"This workspace contains embeddings of {stored_space}, and the bundle is for {bundle_description}. "
        "The images must be embedded again, in a new workspace that imports the bundle first: "
        f"`{' && '.join(shlex.join(['louvre', *arguments, '-w', str(new_workspace)]) for arguments in commands)}`."
    )


def _copy_interpretation(source: DictionaryStore, target: DictionaryStore) -> None:
    """Copy the prototypes, labels, scores, taxonomy and edits that `target` lacks from `source`."""
    rendered_concepts = target.get_rendered_concepts()
    if new_rows := [row for row in source.prototypes.read_rows() if row["concept"] not in rendered_concepts]:
        for concept in (row["concept"] for row in new_rows):
            if not source.get_prototype_path(concept).resolve().is_relative_to(source.path.resolve()):
                raise UserError(
                    f"{source.get_prototype_path(concept)} is a link, not an image file. Export the bundle again."
                )
            write_bytes(target.get_prototype_path(concept), source.get_prototype_path(concept).read_bytes())
        for decoder in {row["decoder"] for row in new_rows}:
            if (control_file := get_control_path(source, decoder)).is_file() and not control_file.is_symlink():
                write_bytes(get_control_path(target, decoder), control_file.read_bytes())
        target.prototypes.write(pd.DataFrame(target.prototypes.read_rows() + new_rows))
    existing_keys = {
        (entry.label.concept, entry.source)
        for entry in map(_make_entry_shareable, target.label_store.get_latest_entries())
    }
    paid_concepts = {concept for concept, entry in target.label_store.get_best_labels().items() if entry.is_paid}
    # The newest label takes precedence, so a bundle's free label must not be added after a paid one.
    entries = (
        _make_entry_shareable(entry)
        for entry in source.label_store.get_latest_entries()
        if entry.is_paid or entry.label.concept not in paid_concepts
    )
    target.label_store.add_entries(
        entry for entry in entries if (entry.label.concept, entry.source) not in existing_keys
    )
    copy_tree_and_edits(source, target)
    scored_keys = set(read_label_scores(target)[["concept", "name"]].itertuples(index=False, name=None))
    scores = [Score(*row) for row in ScoreStore(source).read_table().itertuples(index=False)]
    if scores := [score for score in scores if (score.concept, score.name) not in scored_keys]:
        ScoreStore(target).add_scores(score._replace(judge=strip_source_path(score.judge)) for score in scores)


def _make_entry_shareable(entry: LabelEntry) -> LabelEntry:
    return entry._replace(source=strip_source_path(entry.source))
