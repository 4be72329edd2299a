"""An evaluation's directory: its fixed inputs, the generated images, cached scores and the results."""

import shutil
import sqlite3
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path

import numpy as np

from interp.workspace.atomic_files import hash_values, lock_artefact
from sae.errors import LouvreError, UserError

DEFAULT_EVALUATION_NAME = "evaluation"
TABLES = ("table1", "movement", "presence", "timing", "scores")
FIGURES = ("figure4", "figure6", "figure11")

CachedCompute = Callable[[Sequence[object], Callable[[], object]], np.ndarray]
"""Takes a cache key and a function that computes the values, and returns the values as a flat float64 array."""


class EvaluationInputs:
    """Paths of the inputs that all methods share. `artist` and `content` are names from the protocol."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.protocol_path = root / "protocol.json"
        self.artists_path = root / "artists.csv"
        self.captions_path = root / "content" / "captions.csv"

    def get_reference_path(self, artist: str, file_name: str) -> Path:
        return self.root / "references" / artist / file_name

    def get_held_out_path(self, artist: str, file_name: str) -> Path:
        return self.root / "held-out" / artist / file_name

    def get_content_path(self, content: str) -> Path:
        return self.root / "content" / f"{content}.png"


class EvaluationStore:
    """The files of one evaluation."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.inputs = EvaluationInputs(root / "inputs")
        self.page_path = root / "index.html"

    def get_image_path(self, run: str, artist: str, content: str) -> Path:
        return self.root / "images" / run / artist / f"{content}.png"

    def get_table_path(self, name: str) -> Path:
        return self.root / f"{name}.csv"

    def get_figure_path(self, name: str) -> Path:
        return self.root / f"{name}.png"

    @contextmanager
    def lock_for_writing(self) -> Iterator[None]:
        """Hold the evaluation's lock. Raise `UserError` if `root` contains files but no evaluation."""
        is_occupied = self.root.is_file() or (self.root.exists() and any(self.root.glob("[!.]*")))
        if is_occupied and not self.inputs.protocol_path.exists():
            raise UserError(f"{self.root} is neither an evaluation nor an empty directory. Give -o a new directory.")
        with lock_artefact(self.root, "evaluation"):
            yield

    @contextmanager
    def write_inputs_atomically(self) -> Iterator[EvaluationInputs]:
        """Yield inputs in a temporary directory, then atomically rename that directory to `inputs.root`."""
        temporary_directory = self.root / ".draft-inputs"
        shutil.rmtree(temporary_directory, ignore_errors=True)
        try:
            yield EvaluationInputs(temporary_directory)
            temporary_directory.rename(self.inputs.root)
        finally:
            shutil.rmtree(temporary_directory, ignore_errors=True)

    @contextmanager
    def open_score_cache(self) -> Iterator[CachedCompute]:
        """Yield a function that caches computed values.

        Each is committed at once, so an interruption loses at most one.
        """
        path = self.root / "measured.sqlite"
        try:
            with closing(sqlite3.connect(path, isolation_level=None)) as connection:
                connection.execute("CREATE TABLE IF NOT EXISTS measured (inputs TEXT PRIMARY KEY, numbers BLOB)")
                yield partial(_get_or_compute_scores, connection)
        except sqlite3.DatabaseError as error:
            raise LouvreError(f"Cannot use {path} ({error}). Delete it to measure everything again.") from error


def _get_or_compute_scores(
    connection: sqlite3.Connection, inputs: Sequence[object], compute: Callable[[], object]
) -> np.ndarray:
    key = hash_values(*inputs)
    if row := connection.execute("SELECT numbers FROM measured WHERE inputs = ?", [key]).fetchone():
        return np.frombuffer(row[0], "<f8")
    scores = np.asarray(compute(), "<f8").ravel()
    connection.execute("INSERT INTO measured VALUES (?, ?)", [key, scores.tobytes()])
    return scores
