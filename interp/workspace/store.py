"""The workspace directory: its manifest, settings, shards, records and dictionaries."""

import json
import tomllib
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path

from interp.settings import Overrides, Settings
from interp.workspace.atomic_files import hash_values, lock_artefact, write_bytes
from interp.workspace.checksums import (
    CHECKSUM_LOG_FILE,
    LOCK_DIRECTORY,
    MANAGED_DIRECTORIES,
    MANIFEST_FILE,
)
from interp.workspace.dictionaries import DictionaryStore
from interp.workspace.errors import (
    CorruptFileError,
    translate_read_errors,
    translate_write_errors,
    verify_checksum,
)
from interp.workspace.manifest import FORMAT_VERSION, Manifest
from interp.workspace.parquet import TableFile
from interp.workspace.shards import Shard
from sae.errors import UserError

MANIFEST_COPY_FILE = "louvre.json.copy"
SETTINGS_FILE = "louvre.toml"


class Store:
    """The files of the workspace at `root`."""

    def __init__(self, root: str | Path) -> None:
        self.root = Path(root).expanduser().resolve()
        self.sample_directory = self.root / "sample"

    def exists(self) -> bool:
        """Return whether `root` is a workspace, even one whose manifest is missing, so that it is not created again."""
        return (self.root / MANIFEST_FILE).exists() or (
            (self.root / CHECKSUM_LOG_FILE).exists() and (self.root / "records").exists()
        )

    def create(self, settings: Settings, *, synthetic: bool = False) -> None:
        """Create the workspace with `settings` unless it exists. Raise `UserError` if `root` has unrelated files."""
        if self.exists():
            return
        managed_names = (SETTINGS_FILE, CHECKSUM_LOG_FILE, MANIFEST_FILE, MANIFEST_COPY_FILE)
        # These files may come from a concurrent or interrupted `create`.
        if self.root.exists() and (
            self.root.is_file()
            or any(path.name not in managed_names and path.name[0] != "." for path in self.root.iterdir())
        ):
            raise UserError(f"{self.root} is neither a workspace nor an empty directory. Give -w a new directory.")
        with self.lock_artefact("manifest", wait=True):
            if not self.exists():
                self._write_manifest(Manifest(settings=settings, synthetic=synthetic))

    def lock_artefact(self, artefact: str, *, wait: bool = False) -> AbstractContextManager[None]:
        return lock_artefact(self.root, artefact, wait=wait)

    @contextmanager
    def lock_shard_readers(self) -> Iterator[None]:
        """Hold the locks of all jobs that read shards, so that the caller can delete or replace shards."""
        with ExitStack() as locks:
            locks.enter_context(self.lock_artefact("images"))
            for path in self.root.glob(f"{LOCK_DIRECTORY}/training-*"):
                locks.enter_context(self.lock_artefact(path.name))
            for dictionary_store in self.list_all_dictionary_stores():
                for artefact in ("index", "profiles", "audit"):
                    locks.enter_context(dictionary_store.lock_artefact(artefact))
            locks.enter_context(self.lock_artefact("faiss", wait=True))  # A FAISS worker can outlive a killed job.
            yield

    def read_manifest(self) -> Manifest:
        """Read and return the current manifest. Every call parses the file."""
        if not self.exists():
            raise UserError(f"There is no workspace in {self.root}. Make one with `louvre run DIR`, or give -w.")
        path = self.root / MANIFEST_FILE
        try:
            with translate_read_errors(path):
                manifest_data = json.loads(path.read_bytes())
                if manifest_data["format_version"] > FORMAT_VERSION:
                    raise UserError(f"{self.root} was written by a newer louvre. Upgrade louvre to open it.")
                return Manifest.model_validate(manifest_data)
        except CorruptFileError as error:
            raise self._make_manifest_error() from error

    def require_valid_manifest(self) -> None:
        """Raise `CorruptFileError` if the manifest differs from its copy and from its recorded checksums.

        Call this before a write, which would record a checksum for corrupt content and propagate it to the copy. A
        crash between the two writes also makes the files differ, so the checksum decides.
        """
        path, copy_path = self.root / MANIFEST_FILE, self.root / MANIFEST_COPY_FILE
        if path.exists() and copy_path.exists() and path.read_bytes() != copy_path.read_bytes():
            try:
                self.verify_checksums([path])
            except CorruptFileError as error:
                raise self._make_manifest_error() from error

    def _make_manifest_error(self) -> CorruptFileError:
        path = self.root / MANIFEST_FILE
        return CorruptFileError(
            f"{path} is {'damaged' if path.exists() else 'missing'}. {self.get_manifest_repair_hint()}"
        )

    def get_manifest_repair_hint(self) -> str:
        return (
            f"Copy {MANIFEST_COPY_FILE} over it."
            if (self.root / MANIFEST_COPY_FILE).exists()
            else "Restore it from a copy."
        )

    @contextmanager
    def update_manifest(self) -> Iterator[Manifest]:
        """Yield the manifest for modification under its lock, then write it atomically."""
        with self.lock_artefact("manifest", wait=True):
            self.require_valid_manifest()
            manifest = self.read_manifest()
            yield manifest
            self._write_manifest(manifest)

    def _write_manifest(self, manifest: Manifest) -> None:
        manifest.format_version = FORMAT_VERSION  # Later formats only add fields, so this is the whole migration.
        manifest_bytes = manifest.model_dump_json(indent=1).encode()
        # The copy is written first, so that it never lists a deleted shard.
        paths = (self.root / MANIFEST_COPY_FILE, self.root / MANIFEST_FILE)
        with translate_write_errors(self.root / CHECKSUM_LOG_FILE):
            (self.root / CHECKSUM_LOG_FILE).open("a").close()
        for path in paths:
            if not path.exists() or path.read_bytes() != manifest_bytes:
                write_bytes(path, manifest_bytes)

    def verify_checksums(self, paths: Iterable[Path]) -> None:
        """Raise `CorruptFileError` for the first of `paths` that fails its checksum, and mark it as corrupt.

        Call this before computing from arrays, in which a corrupt byte causes no parse error.
        """
        for path in filter(Path.exists, paths):  # The reader of a missing file reports it.
            verify_checksum(path)

    def verify_embedding_checksums(self, shards: Iterable[str]) -> None:
        self.verify_checksums(self.get_shard(name).embeddings_path for name in shards)

    def read_overrides(self) -> Overrides:
        """Return the settings in `louvre.toml`, or {} if the file does not exist."""
        path = self.root / SETTINGS_FILE
        try:
            return tomllib.loads(path.read_text(encoding="utf-8-sig")) if path.exists() else {}
        except ValueError as error:
            raise UserError(f"{path} is not valid TOML in UTF-8: {error}.") from error

    def get_source_name(self, path: str | Path) -> str:
        """Return the manifest key of `path`: relative inside the workspace, to survive a move, and else absolute."""
        resolved_path = Path(path).expanduser().resolve()
        return (
            resolved_path.relative_to(self.root) if resolved_path.is_relative_to(self.root) else resolved_path
        ).as_posix()

    def get_source_path(self, name: str) -> Path:
        return self.root / name

    def get_records_table(self, source: str) -> TableFile:
        return TableFile(self.root / "records" / f"{hash_values(source)}.parquet")

    def get_shard(self, name: str) -> Shard:
        return Shard(self.root / "shards", name)

    def get_checkpoint_path(self, request_hash: str) -> Path:
        return self.root / "checkpoints" / f"{request_hash}.safetensors"

    def get_sweep_table(self, name: str) -> TableFile:
        return TableFile(self.root / "sweeps" / f"{name}.parquet")

    def get_dictionary_store(self, dictionary_id: str) -> DictionaryStore:
        return DictionaryStore(self.root / "dictionaries" / dictionary_id)

    def list_all_dictionary_stores(self) -> list[DictionaryStore]:
        """Return a store for every dictionary directory, including unfinished and corrupt ones."""
        return [DictionaryStore(path) for path in sorted(self.root.glob("dictionaries/[!.]*/"))]

    def list_dictionaries(self) -> list[DictionaryStore]:
        """Return the stores of the complete dictionaries, oldest first."""
        dictionary_stores = (
            dictionary_store for dictionary_store in self.list_all_dictionary_stores() if dictionary_store.exists()
        )
        return sorted(dictionary_stores, key=lambda dictionary_store: dictionary_store.record.created)

    def find_dictionary(self, id_prefix: str) -> DictionaryStore:
        """Return the dictionary whose id starts with `id_prefix`. Raise `UserError` unless exactly one does."""
        matches = [
            dictionary_store
            for dictionary_store in self.list_dictionaries()
            if dictionary_store.id.startswith(id_prefix)
        ]
        if len(matches) != 1:
            raise UserError(f"{id_prefix!r} names {len(matches)} dictionaries here. See `louvre sae list`.")
        return matches[0]

    def is_managed_path(self, path: Path) -> bool:
        """Return whether `path` is inside one of `MANAGED_DIRECTORIES`, which only louvre writes to."""
        return any(path.resolve().is_relative_to(self.root / name) for name in MANAGED_DIRECTORIES)

    def compute_version(self) -> str:
        """Return a hash that changes whenever any data that a reader displays changes. It serves as a cache key."""
        patterns = (MANIFEST_FILE, SETTINGS_FILE, "sweeps/[!.]*", "dictionaries/*/[!.]*")
        modification_times = []
        for path in sorted(path for pattern in patterns for path in self.root.glob(pattern)):
            with suppress(FileNotFoundError):
                if path.suffix != ".sqlite-shm":  # Readers also modify this file.
                    modification_times.append((path.name, path.stat().st_mtime_ns))
        return hash_values(modification_times)
