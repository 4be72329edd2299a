"""The `profile` job: every group's profiles, and each generator's deviations within its cohort."""

from interp.corpus.records import read_usable_records
from interp.exemplars.indexing import iter_live_codes
from interp.profiles.inputs import get_profile_state, hash_profile_inputs
from interp.progress import Outcome
from interp.runtime.context import Context
from interp.text import format_count
from interp.workspace.dictionaries import DictionaryStore


def run_profile_stage(context: Context) -> Outcome:
    """Write the profiles and deviations tables unless they are current, and report their groups and cohorts."""
    store, dictionary_store, settings = context.store, context.get_dictionary_store(), context.settings.profile
    with dictionary_store.lock_artefact("profiles"):
        manifest = store.read_manifest()
        if get_profile_state(context, manifest, dictionary_store) != "done" or _has_format_1_deviations(
            dictionary_store
        ):
            from interp.profiles.image_filters import find_failed_images, get_exclusion_reasons
            from interp.profiles.tables import compute_profile_tables

            records = read_usable_records(store, manifest).reset_index(drop=True)
            generated_records = records[records["kind"].eq("generated")]
            excluded_indices = (
                get_exclusion_reasons(generated_records, find_failed_images(context, generated_records)).index
                if len(generated_records)
                else []
            )
            profiles, deviations = compute_profile_tables(
                records,
                iter_live_codes(store, manifest, dictionary_store),
                dictionary_store.record.concepts,
                settings.min_presence,
                settings.strength,
                list(excluded_indices),
            )
            input_hash = hash_profile_inputs(context, manifest)
            dictionary_store.deviations.write(deviations, input_hash)
            dictionary_store.profiles.write(profiles, input_hash)
    group_count = len(dictionary_store.profiles.read(["kind", "group"]).drop_duplicates())
    cohorts = dictionary_store.deviations.read(["cohort"]).cohort.unique().tolist()
    message = (
        f"{format_count(group_count, 'group')} profiled; {format_count(len(cohorts), 'cohort')} of generators that "
        "share prompts."
    )
    return Outcome("profile", message, {"groups": group_count, "cohorts": cohorts})


def _has_format_1_deviations(dictionary_store: DictionaryStore) -> bool:
    """Return whether the deviations table has the weaker test of workspace format 1.

    Its input hash equals that of a current table, so only its columns identify it. It does not count as stale: queries
    return it unchanged, and only `louvre profile` or `louvre run` replaces it.
    """
    return "q_covers" not in dictionary_store.deviations.read_column_names()
