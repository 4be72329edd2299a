"""A dictionary's directory: its weights and all data derived from that dictionary."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import asdict
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from pydantic import BaseModel, Field
from safetensors.numpy import load_file, save

from interp.workspace.atomic_files import hash_values, lock_artefact, write_bytes, write_file_atomically
from interp.workspace.errors import CorruptFileError, translate_read_errors, translate_write_errors
from interp.workspace.labels import LabelStore
from interp.workspace.parquet import TableFile
from interp.workspace.request_log import RequestLog
from interp.workspace.shards import validate_webp
from sae.errors import UserError
from sae.training.recipe import Recipe

if TYPE_CHECKING:
    from scipy import sparse

    from sae.dictionary import Dictionary


class DictionaryRecord(BaseModel):
    """The contents of `dictionary.json`: a dictionary's origin, recipe and metrics."""

    concepts: int
    created: datetime = Field(default_factory=lambda: datetime.now(UTC))
    origin: str = "trained"
    recipe: Recipe | None = None
    mixture: dict[str, float] = {}
    requests: list[str] = []
    """Hashes of recipe and data that identify finished training runs. Two recipes can give the same weights."""
    shards: list[str] = []
    """The shards in the workspace at training time."""
    metrics: dict[str, Any] = {}


class DictionaryStore:
    """The files of one dictionary, in a directory that is named by the dictionary id."""

    def __init__(self, path: Path) -> None:
        self.path, self.id = path, path.name
        self.curve = TableFile(path / "curve.parquet")
        self.statistics = TableFile(path / "statistics.parquet")
        self.fit = TableFile(path / "fit.parquet")
        self.exemplars = TableFile(path / "exemplars.parquet")
        self.profiles = TableFile(path / "profiles.parquet")
        self.deviations = TableFile(path / "deviations.parquet")
        self.prototypes = TableFile(path / "prototypes.parquet")
        # Tables that a bundle carries from the workspace in which the dictionary was trained.
        self.bundle_statistics = TableFile(path / "home-statistics.parquet")
        self.bundle_profiles = TableFile(path / "home-profiles.parquet")
        self.bundle_thumbnails = TableFile(path / "home-thumbnails.parquet")
        self.label_store = LabelStore(path / "labels.sqlite")
        self.request_log = RequestLog(path / "calls.sqlite")
        self.stale_labels = TableFile(path / "stale.parquet")
        self.record_path, self.weights_path = path / "dictionary.json", path / "weights.safetensors"

    def exists(self) -> bool:
        return self.record_path.exists()

    def lock_artefact(self, artefact: str, *, wait: bool = False) -> AbstractContextManager[None]:
        return lock_artefact(self.path, artefact, wait=wait)

    @cached_property
    def record(self) -> DictionaryRecord:
        with translate_read_errors(self.record_path):
            return DictionaryRecord.model_validate_json(self.record_path.read_bytes())

    @cached_property
    def dictionary(self) -> Dictionary:
        from sae.dictionary import Dictionary

        with translate_read_errors(self.weights_path, verify=False):  # The id is a stronger checksum.
            dictionary = Dictionary.load(self.weights_path)
            if dictionary.id != self.id:
                raise ValueError("the weights do not hash to their id")
        return dictionary

    def has_weights(self) -> bool:
        """Return whether the weights file exists and is valid."""
        try:
            return bool(self.dictionary)
        except CorruptFileError:
            return False

    def get_summary(self) -> dict[str, Any]:
        """Return the id, origin, concept count, recipe and metrics as one flat row."""
        record = self.record
        recipe = asdict(record.recipe) | {"mixture": record.mixture} if record.recipe else {}
        return {"id": self.id, "origin": record.origin, "concepts": record.concepts, **recipe, **record.metrics}

    def validate_concept_id(self, concept: int) -> int:
        """Return `concept` if it is in [0, concept count). Raise `UserError` otherwise."""
        if not 0 <= concept < self.record.concepts:
            raise UserError(f"There is no concept {concept}: ids range from 0 to {self.record.concepts - 1}.")
        return concept

    @contextmanager
    def lock_stage(self, stage: str) -> Iterator[None]:
        """Hold the lock of `stage`, and mark the stage as unfinished until the block completes."""
        with self.lock_artefact(f"{stage} stage"), self.mark_stage_unfinished(stage):
            yield

    @contextmanager
    def mark_stage_unfinished(self, stage: str) -> Iterator[None]:
        """Keep a marker file for `stage` until the block completes, so that `status` detects an interrupted stage."""
        marker = self.path / f"{stage}.unfinished"
        was_unfinished = marker.exists()
        with translate_write_errors(marker):
            marker.touch()
        try:
            yield
        except UserError:  # A rejected request does not change the state of the stage.
            if not was_unfinished:
                marker.unlink()
            raise
        marker.unlink()

    def get_unfinished_stages(self) -> set[str]:
        return {path.stem for path in self.path.glob("*.unfinished")}

    def write_dictionary(self, dictionary: Dictionary, record: DictionaryRecord) -> None:
        """Write `dictionary` and then `record`. The record is written last because `exists` tests for it."""
        with write_file_atomically(self.weights_path) as temporary_path:
            dictionary.save(temporary_path)
        write_bytes(self.record_path, record.model_dump_json(indent=2).encode())

    def get_codes_path(self, shard: str) -> Path:
        return self.path / "codes" / f"{shard}.safetensors"

    def read_codes(self, shard: str) -> tuple[sparse.csr_array, np.ndarray]:
        """Return the codes of `shard` and each image's mean squared reconstruction error."""
        from scipy import sparse

        if not self.get_codes_path(shard).exists():
            raise UserError("Some images have no codes yet. Run `louvre index`.")
        with translate_read_errors(self.get_codes_path(shard)):
            arrays = load_file(self.get_codes_path(shard))
            shape = (len(arrays["error"]), self.record.concepts)
            codes = sparse.csr_array((arrays["data"], arrays["indices"], arrays["indptr"]), shape)
            codes.check_format()  # SciPy would crash on an index out of range.
        return codes, arrays["error"]

    def write_codes(self, shard: str, codes: sparse.csr_array, error: np.ndarray) -> None:
        arrays = {"data": codes.data, "indices": codes.indices.astype(np.int32), "indptr": codes.indptr, "error": error}
        write_bytes(self.get_codes_path(shard), save(arrays))

    def get_prototype_path(self, concept: int) -> Path:
        return self.path / "prototypes" / f"{concept:05}.webp"

    def read_prototype(self, concept: int) -> bytes:
        """Return the prototype of `concept` as WebP bytes."""
        with translate_read_errors(path := self.get_prototype_path(concept)):
            return validate_webp(path.read_bytes())

    def get_preview_path(self, job: str, number: int) -> Path:
        return self.path / "previews" / f"{job}-{number}.jpg"

    def get_stale_concepts(self) -> set[int]:
        """Return the concepts whose current exemplars differ from those that their label was derived from."""
        if not (stale_rows := self.stale_labels.read_rows()):
            return set()
        best_labels = self.label_store.get_best_labels()
        return {
            row["concept"]
            for row in stale_rows
            if hash_values(sorted(best_labels[row["concept"]].exemplars)) == row["saw"]
        }

    def get_rendered_concepts(self) -> set[int]:
        return {row["concept"] for row in self.prototypes.read_rows()}
