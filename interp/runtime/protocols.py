"""The interface between a shard function and the executor, local or Ray, that runs it."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from enum import Flag, auto
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

import numpy as np

from interp.settings import Settings

if TYPE_CHECKING:
    from sae.dictionary import Dictionary
    from sae.encoders import Encoder


class WorkerResources(Flag):
    """The resources that the driver must send to Ray workers."""

    ENCODER = auto()
    DICTIONARY = auto()
    ARRAYS = auto()


class ModelProvider(Protocol):
    """The resources available to a shard function.

    There is no store: a task can run twice, so only the caller writes.
    """

    settings: Settings

    @property
    def encoder(self) -> Encoder: ...

    @property
    def dictionary(self) -> Dictionary: ...

    def get_or_load_model[T](self, key: Hashable, load: Callable[[], T]) -> T:
        """Return the model cached under `key`, calling `load` at most once per process."""

    def read_array(self, path: Path) -> np.ndarray:
        """Return the array in the workspace's .npy file at `path`."""

    def require_files(self, files: Iterable[str]) -> None:
        """Raise if any of `files` is unreadable on this machine, so that it is not recorded as a corrupt image."""

    def report_progress(self, completed_count: int) -> None:
        """Report progress between results. `completed_count` counts from the first item."""


type ShardFunction[Item, Result] = Callable[[ModelProvider, Sequence[Item]], Iterator[Result]]
"""Yields one result per item. A local run passes all items in one call, so that the function can prefetch."""
