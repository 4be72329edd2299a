"""The input hash of the stored profile tables, and their staleness test. Imports no pandas."""

from typing import Literal

from interp.runtime.context import Context
from interp.workspace.atomic_files import hash_values
from interp.workspace.dictionaries import DictionaryStore
from interp.workspace.manifest import Manifest


def hash_profile_inputs(context: Context, manifest: Manifest) -> str:
    """Return the hash of the images in `manifest` and of the `profile` settings."""
    return hash_values(manifest.content_hash, context.settings.profile.model_dump())


def get_profile_state(
    context: Context, manifest: Manifest, dictionary_store: DictionaryStore
) -> Literal["done", "stale", "missing"]:
    """Compare the input hashes of the profiles and deviations tables in `dictionary_store` with the current one."""
    stored_hashes = {dictionary_store.profiles.read_input_hash(), dictionary_store.deviations.read_input_hash()}
    if None in stored_hashes:
        return "missing"
    return "done" if stored_hashes == {hash_profile_inputs(context, manifest)} else "stale"
