"""Which outputs of the index stage are missing or out of date. Imports no pandas, so that `status` stays fast."""

from dataclasses import dataclass

from interp.workspace.dictionaries import DictionaryStore
from interp.workspace.manifest import Manifest
from interp.workspace.store import Store


@dataclass(frozen=True)
class IndexStaleness:
    unencoded_shards: list[str]
    """Shards without a codes file."""
    unindexed_shards: list[str]
    """Shards without a FAISS index."""
    tables_missing: bool
    statistics_stale: bool
    """Also True if the table is missing; likewise `exemplars_stale`."""
    exemplars_stale: bool

    @property
    def tables_stale(self) -> bool:
        return self.statistics_stale or self.exemplars_stale


def get_index_staleness(store: Store, manifest: Manifest, dictionary_store: DictionaryStore) -> IndexStaleness:
    """Compare the index files of `dictionary_store` with the shards and the content hash in `manifest`."""
    statistics_hash = dictionary_store.statistics.read_input_hash()
    exemplars_hash = dictionary_store.exemplars.read_input_hash()
    return IndexStaleness(
        unencoded_shards=[name for name in manifest.shards if not dictionary_store.get_codes_path(name).exists()],
        unindexed_shards=[name for name in manifest.shards if not store.get_shard(name).index_path.exists()],
        tables_missing=statistics_hash is None or exemplars_hash is None,
        statistics_stale=statistics_hash != manifest.content_hash,
        exemplars_stale=exemplars_hash != manifest.content_hash,
    )
