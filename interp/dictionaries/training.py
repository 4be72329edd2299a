"""The `train` job, and the metrics stored with every dictionary."""

import hashlib
from dataclasses import asdict
from typing import Any

import pandas as pd

from interp.dictionaries.splits import Splits
from interp.progress import Outcome
from interp.runtime.context import Context
from interp.text import format_count
from interp.workspace.atomic_files import hash_values
from interp.workspace.dictionaries import DictionaryRecord, DictionaryStore
from sae import metrics
from sae.dictionary import Dictionary
from sae.errors import UserError
from sae.training.recipe import PAPER, Recipe

DEAD_WINDOW_IMAGES = 262_144
PAPER_IMAGES_PER_CONCEPT = 10
POOR_FIT_R2 = 0.5


def run_training(context: Context) -> Outcome:
    """Train a dictionary with the settings of `context`, unless it exists, and return a summary."""
    dictionary_store, is_new = train_dictionary(context)
    message = (
        describe_dictionary(dictionary_store)
        if is_new
        else f"These settings and images already gave dictionary {dictionary_store.id}."
    )
    if dictionary_store.record.metrics["r2"] < POOR_FIT_R2:
        message += "\n  It describes unseen images poorly. More images, or more concepts and steps, would help."
    hint = format_switch_hint(context, dictionary_store)
    return Outcome("train", message + hint, dictionary_store.get_summary() | {"current": not hint})


def format_switch_hint(context: Context, dictionary_store: DictionaryStore) -> str:
    """Return a hint on making `dictionary_store` the current dictionary, or "" if it already is."""
    current_id = context.store.read_manifest().dictionary
    if current_id == dictionary_store.id:
        return ""
    return f"\n  {current_id} stays the current dictionary. To switch: `louvre sae use {dictionary_store.id}`."


def train_dictionary(context: Context) -> tuple[DictionaryStore, bool]:
    """Return the dictionary for the settings of `context`, and whether it was trained by this call."""
    store, settings, manifest = context.store, context.settings, context.store.read_manifest()
    splits = Splits(store, manifest, settings.mixture)
    training_parts = splits.build_training_parts()
    recipe = size_recipe(context, splits.count_images("train"))
    data_hash = hashlib.sha256(pd.util.hash_pandas_object(splits.images, categorize=False).to_numpy()).hexdigest()
    request_hash = hash_values(asdict(recipe), data_hash)
    with store.lock_artefact(f"training-{request_hash}"):
        for dictionary_store in store.list_dictionaries():
            if request_hash in dictionary_store.record.requests and dictionary_store.has_weights():
                set_initial_dictionary(context, dictionary_store)
                return dictionary_store, False
        store.verify_embedding_checksums(manifest.shards)
        from sae.training import trainer

        assert manifest.space is not None
        checkpoint_path = store.get_checkpoint_path(request_hash)
        checkpoint_path.parent.mkdir(exist_ok=True)
        with context.progress.task(f"Training {recipe.concepts:,} concepts", recipe.steps) as report_progress:
            training_result = trainer.train(
                training_parts,
                splits.read_split("calibration"),
                manifest.space,
                recipe,
                device=settings.device,
                checkpoint=checkpoint_path,
                on_step=report_progress,
            )
        dictionary_metrics = measure_dictionary(context, training_result.dictionary, splits)
        dictionary_store = store.get_dictionary_store(training_result.dictionary.id)
        record = DictionaryRecord(
            concepts=recipe.concepts,
            recipe=recipe,
            mixture=settings.mixture,
            requests=[request_hash],
            shards=list(manifest.shards),
            metrics=dictionary_metrics,
        )
        if dictionary_store.exists():
            record = dictionary_store.record
            record.requests = list(dict.fromkeys([*record.requests, request_hash]))
        else:
            dictionary_store.curve.write(pd.DataFrame(training_result.curve))
        dictionary_store.write_dictionary(training_result.dictionary, record)
        set_initial_dictionary(context, dictionary_store)
        checkpoint_path.unlink(missing_ok=True)
    return dictionary_store, True


def set_initial_dictionary(context: Context, dictionary_store: DictionaryStore) -> None:
    """Make `dictionary_store` the current dictionary if the workspace has none."""
    with context.store.update_manifest() as manifest:
        manifest.dictionary = manifest.dictionary or dictionary_store.id


def measure_dictionary(context: Context, dictionary: Dictionary, splits: Splits) -> dict[str, Any]:
    """Return the test-split fit, concept usage and decoder metrics of `dictionary`, with the split sizes."""
    device = context.settings.device
    return {
        **metrics.compute_fit_metrics(dictionary, splits.read_split("test"), device),
        **metrics.compute_usage_metrics(dictionary, splits.sample_embeddings(DEAD_WINDOW_IMAGES), device),
        "stable_rank": metrics.compute_stable_rank(dictionary.decoder),
        "duplicate_share": metrics.compute_duplicate_fraction(dictionary.decoder),
        **{f"n_{split}": splits.count_images(split) for split in ("train", "calibration", "test")},
    }


def describe_dictionary(dictionary_store: DictionaryStore) -> str:
    dictionary_metrics = dictionary_store.record.metrics
    return (
        f"Dictionary {dictionary_store.id} has {format_count(dictionary_store.record.concepts, 'concept')}: R² "
        f"{dictionary_metrics['r2']:.3f} and {dictionary_metrics['l0']:.0f} active an image on "
        f"{format_count(dictionary_metrics['n_test'], 'held-out image')}, {dictionary_metrics['dead_share']:.1%} dead "
        f"over {format_count(dictionary_metrics['dead_window'], 'image')}."
    )


def size_recipe(context: Context, row_count: int) -> Recipe:
    """Return the training recipe, with its automatic sizes resolved for `row_count` training images."""
    recipe = context.settings.train
    if recipe.concepts == PAPER.concepts and not context.has_override("train", "concepts"):
        require_paper_scale(row_count)
    return recipe.resolve_sizes(row_count)


def require_paper_scale(row_count: int) -> None:
    """Raise `UserError`, with suggested settings, if `row_count` is too small for the paper's concept count."""
    required_count = PAPER.concepts * PAPER_IMAGES_PER_CONCEPT
    if row_count < required_count:
        suggested_recipe = Recipe().resolve_sizes(row_count)
        raise UserError(
            f"The paper's {PAPER.concepts:,} concepts need {required_count:,} training images, and there are "
            f"{row_count:,}. Try `louvre train --concepts {suggested_recipe.concepts} --k "
            f"{min(suggested_recipe.k, PAPER.k)} --batch-size {suggested_recipe.batch_size} --steps "
            f"{4 * suggested_recipe.steps} --learning-rate {suggested_recipe.learning_rate}`."
        )
