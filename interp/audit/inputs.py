"""The options and input hashes of an audit, and whether the stored audit still matches them."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, Literal

from interp.audit.tables import TABLE_NAMES, Audit
from interp.autointerp.vocabulary import Vocabulary, select_vocabulary
from interp.runtime.context import Context
from interp.workspace.atomic_files import hash_values
from interp.workspace.audits import AuditStore
from interp.workspace.manifest import Manifest
from sae.errors import UserError

METHOD_VERSION = 6
"""Increment this whenever the same inputs would give different results."""


@dataclass(frozen=True)
class AuditOptions:
    """The options of an audit. The field names are stored and hashed."""

    all_concepts: bool = False
    photo: Sequence[str] = ()
    """The groups of the photographic reference; by default every `photo`."""
    artwork: Sequence[str] = ()
    reencode: bool | None = None
    """Whether to run the re-encoding check; by default where file formats differ."""
    seed: int = 0

    def __post_init__(self) -> None:
        for reference_kind in ("photo", "artwork"):
            names = getattr(self, reference_kind)
            object.__setattr__(self, reference_kind, (names,) if isinstance(names, str) else tuple(names))
        if not isinstance(self.seed, int) or not 0 <= self.seed < 2**32:
            raise UserError(f"The seed must be an integer from 0 to {2**32 - 1}, not {self.seed!r}.")


def load_vocabulary(context: Context, all_concepts: bool) -> Vocabulary:
    """Return the vocabulary from the stored labels: the aesthetic concepts, or all if `all_concepts`."""
    from interp.autointerp.label_table import build_label_table

    return select_vocabulary(build_label_table(context.get_dictionary_store()), all_concepts)


def compute_input_hashes(context: Context, manifest: Manifest, vocabulary: Vocabulary) -> dict[str, str | None]:
    """Return the hashes of the images, `vocabulary`, dictionary and embedding space that an audit depends on."""
    dictionary_store = context.get_dictionary_store()
    defaults = {name: (source.kind, source.group) for name, source in manifest.sources.items()}
    # The hash detects a later bundle with other references in equally many rows. Workspace formats 1 and 2 (before
    # louvre 0.3) store none, and the row count keeps their audits from appearing stale.
    bundle_version = dictionary_store.bundle_profiles.read_input_hash() or dictionary_store.bundle_profiles.count_rows()
    return {
        "images": hash_values(manifest.content_hash, defaults, bundle_version),
        "vocabulary": hash_values(vocabulary.table.to_csv(), vocabulary.subjects.tolist(), vocabulary.caveat),
        "dictionary": dictionary_store.id,
        "space": manifest.space.id if manifest.space else None,
    }


def compute_audit_hash(input_hashes: Mapping[str, str | None], options: AuditOptions) -> str:
    """Return one hash of `input_hashes`, `options` and `METHOD_VERSION`."""
    return hash_values(METHOD_VERSION, input_hashes, asdict(options))


def _is_stale(context: Context, methods: Mapping[str, Any]) -> bool:
    options = AuditOptions(**methods["options"])
    try:
        vocabulary = load_vocabulary(context, options.all_concepts)
    except UserError:
        return True
    return methods["inputs"] != compute_audit_hash(
        compute_input_hashes(context, context.store.read_manifest(), vocabulary), options
    )


def get_audit_state(context: Context) -> Literal["done", "stale", "missing"]:
    dictionary_store = context.find_dictionary_store()
    if dictionary_store is None or not AuditStore(dictionary_store).has_audit():
        return "missing"
    return "stale" if _is_stale(context, AuditStore(dictionary_store).read_methods()) else "done"


def load_audit_options(context: Context) -> AuditOptions:
    """Return the options of the stored audit, or the defaults if there is none."""
    audit_store = AuditStore(context.get_dictionary_store())
    return AuditOptions(**audit_store.read_methods()["options"]) if audit_store.has_audit() else AuditOptions()


def read_audit(context: Context) -> Audit:
    """Return the stored audit of the current dictionary. Raises `UserError` if there is none."""
    audit_store = AuditStore(context.get_dictionary_store())
    if not audit_store.has_audit():
        raise UserError("This dictionary has no audit yet. Run `louvre audit`.")
    tables, methods = audit_store.read_audit(TABLE_NAMES)
    return Audit(tables, methods, _is_stale(context, methods))
