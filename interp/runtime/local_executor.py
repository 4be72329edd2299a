"""The models and arrays of a shard function that runs in the calling process."""

from collections.abc import Callable, Hashable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from interp.runtime.context import Context
from interp.workspace.errors import translate_read_errors

if TYPE_CHECKING:
    from sae.dictionary import Dictionary
    from sae.encoders import Encoder


class LocalModels:
    """The `ModelProvider` of the calling process, backed by the model cache of `context`."""

    def __init__(self, context: Context, report_progress: Callable[[int], None] = lambda completed_count: None) -> None:
        self._context, self._report_progress, self.settings = context, report_progress, context.settings

    @property
    def encoder(self) -> Encoder:
        return self._context.encoder

    @property
    def dictionary(self) -> Dictionary:
        """The selected dictionary. It is cached: reading and hashing a large one is slower than rendering on a GPU."""
        dictionary_store = self._context.get_dictionary_store()
        return self.get_or_load_model(dictionary_store.path, lambda: dictionary_store.dictionary)

    def get_or_load_model[T](self, key: Hashable, load: Callable[[], T]) -> T:
        return self._context.get_or_load_model(key, load)

    def read_array(self, path: Path) -> np.ndarray:
        return map_stored_array(path)

    def require_files(self, files: Iterable[str]) -> None:
        """Do nothing: `files` were listed on this machine."""

    def report_progress(self, completed_count: int) -> None:
        self._report_progress(completed_count)


def map_stored_array(path: Path) -> np.ndarray:
    """Memory-map the .npy file at `path` read-only."""
    with translate_read_errors(path):
        return np.load(path, mmap_mode="r")
