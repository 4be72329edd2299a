"""Storage for the monitor: checkpoint samples and the results of each run, separate from the corpus."""

import json
import shutil
from contextlib import AbstractContextManager
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel, Field, ValidationError

from interp.workspace.atomic_files import hash_values, lock_artefact, write_bytes
from interp.workspace.errors import CorruptFileError, translate_read_errors, verify_checksum
from interp.workspace.parquet import TableFile
from interp.workspace.paths import as_file_name
from interp.workspace.store import Store
from sae.errors import LouvreError

FINAL_LABEL = "final"
"""The label of a run's final weights, as opposed to its numbered checkpoints."""
_RUN_RECORD_FILE = "run.json"


class SampleSet:
    """The samples of one checkpoint. `key` hashes all sampling inputs, so runs with equal inputs share a set."""

    def __init__(self, store: Store, key: str) -> None:
        self.key, self.path = key, store.root / "monitors" / "samples" / as_file_name(key)
        self.table = TableFile(self.path / "samples.parquet")
        """Written last: its existence marks the set as complete."""
        self.embeddings_path = self.path / "embeddings.npy"

    def lock(self) -> AbstractContextManager[None]:
        return lock_artefact(self.path, "samples")

    def read_embeddings(self) -> np.ndarray:
        with translate_read_errors(self.embeddings_path):
            return np.load(self.embeddings_path)

    def get_clip_score_table(self, clip_key: str) -> TableFile:
        return TableFile(self.path / f"clip-{clip_key}.parquet")

    def delete(self) -> None:
        if self.path.exists():
            shutil.rmtree(self.path)


class CheckpointEntry(BaseModel):
    """One checkpoint of a run."""

    label: str
    step: int | None
    samples: str
    """The key of its `SampleSet`."""


class RunRecord(BaseModel):
    """The contents of `run.json`."""

    name: str
    sources: list[str] = []
    """The paths passed to the command that created the run. Empty for a run created by a callback."""
    sampling: dict[str, Any] = {}
    """Prompts, seeds and the pipeline's arguments, which all of its checkpoints share."""
    measuring: dict[str, Any] = {}
    """The references, target, vocabulary and CLIP model of the latest request."""
    entries: list[CheckpointEntry] = []
    updated: datetime = Field(default_factory=lambda: datetime.now(UTC))

    def upsert_entry(self, entry: CheckpointEntry) -> None:
        """Add `entry`, replacing any entry with the same label.

        Entries are sorted by step if all have distinct steps, and otherwise keep insertion order. The final weights are
        last.
        """
        entries = list(
            ({stored_entry.label: stored_entry for stored_entry in self.entries} | {entry.label: entry}).values()
        )
        steps = [stored_entry.step for stored_entry in entries if stored_entry.label != FINAL_LABEL]
        has_unique_steps = None not in steps and len(set(steps)) == len(steps)
        self.entries = sorted(
            entries,
            key=lambda stored_entry: (stored_entry.label == FINAL_LABEL, stored_entry.step if has_unique_steps else 0),
        )


class MonitorResultFiles:
    """The result files of one run under one dictionary."""

    def __init__(self, path: Path) -> None:
        self.checkpoints = TableFile(path / "checkpoints.parquet")
        self.concepts = TableFile(path / "concepts.parquet")
        self.summary_path, self.plot_path = path / "summary.json", path / "plot.svg"

    def exists(self) -> bool:
        return self.summary_path.exists()

    def read_summary(self) -> dict[str, Any]:
        with translate_read_errors(self.summary_path):
            return json.loads(self.summary_path.read_bytes())


class MonitorRunStore:
    """The files of one monitored run."""

    def __init__(self, store: Store, name: str) -> None:
        safe_name = as_file_name(name).lower()  # Some file systems ignore letter case.
        self._store, self.name = store, name
        self.path = _get_runs_directory(store) / (
            safe_name if safe_name == name else f"{safe_name}-{hash_values(name)[:8]}"
        )

    def exists(self) -> bool:
        return (self.path / _RUN_RECORD_FILE).exists()

    def lock(self) -> AbstractContextManager[None]:
        return lock_artefact(_get_runs_directory(self._store), f"run {self.path.name}")

    def read_record(self) -> RunRecord:
        """Return the stored record, or an empty one for a new run."""
        return _read_run_record(self.path / _RUN_RECORD_FILE) if self.exists() else RunRecord(name=self.name)

    def write_record(self, record: RunRecord) -> None:
        """Store `record`, or delete the run if it has no entries.

        Delete the sample sets that no run references any more.
        """
        previous_keys = {entry.samples for entry in self.read_record().entries}
        if record.entries:
            record.updated = datetime.now(UTC)
            write_bytes(self.path / _RUN_RECORD_FILE, record.model_dump_json(indent=1).encode())
        elif self.exists():
            (self.path / _RUN_RECORD_FILE).unlink()
            shutil.rmtree(self.path)
        for key in previous_keys - {entry.samples for run in list_runs(self._store) for entry in run.entries}:
            SampleSet(self._store, key).delete()

    def get_result_files(self, dictionary_id: str) -> MonitorResultFiles:
        return MonitorResultFiles(self.path / dictionary_id)


def list_runs(store: Store) -> list[RunRecord]:
    """Return the records of all runs, most recently updated first."""
    return sorted(
        map(_read_run_record, _get_runs_directory(store).glob(f"*/{_RUN_RECORD_FILE}")),
        key=lambda run: run.updated,
        reverse=True,
    )


def has_runs(store: Store) -> bool:
    return any(_get_runs_directory(store).glob(f"*/{_RUN_RECORD_FILE}"))


def _get_runs_directory(store: Store) -> Path:
    return store.root / "monitors" / "runs"


def _read_run_record(path: Path) -> RunRecord:
    try:
        verify_checksum(path)
        return RunRecord.model_validate_json(path.read_bytes())
    except ValidationError, CorruptFileError:
        raise LouvreError(f"{path} is damaged. Delete its directory, and monitor that run again.") from None
