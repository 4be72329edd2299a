"""The code that runs in a Ray worker: its models, and the execution of one task at a time."""

import os
import pickle
import socket
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import ray

from interp.runtime.local_executor import map_stored_array
from interp.runtime.protocols import ShardFunction
from interp.settings import Settings
from sae.errors import LouvreError, UserError
from sae.space import Space

if TYPE_CHECKING:
    from sae.dictionary import Dictionary
    from sae.encoders import Encoder


def get_package_version() -> str:
    return version("louvre-interp")


class ArrayServer:
    """An actor that serves .npy files from the driver's node, so that workers need no access to the workspace."""

    def read(self, path: Path) -> np.ndarray | Exception:
        """Return the array at `path`. A read error is returned, not raised, so that Ray does not wrap it."""
        try:
            return np.array(map_stored_array(path))
        except (LouvreError, OSError) as error:
            return error


@dataclass
class WorkerModels:
    """The `ModelProvider` that the driver sends to each worker. Models are loaded on first use."""

    settings: Settings
    thread_count: int
    space: Space | None
    dictionary_reference: Any
    """A reference into Ray's object store, which keeps one copy per node."""
    array_server: Any
    """The `ArrayServer` actor."""

    def __post_init__(self) -> None:
        self._model_cache: dict[Hashable, Any] = {}

    @cached_property
    def encoder(self) -> Encoder:
        from sae.encoders import PretrainedEncoder

        self._set_thread_count()
        # The space specifies the revision and the precision, so neither depends on this machine.
        encoder_spec = self.space.encoder() if self.space else None
        assert self.space and encoder_spec
        encoder = PretrainedEncoder(encoder_spec, self.settings.device)
        if encoder.space.id != self.space.id:
            raise UserError(
                f"{encoder_spec.model} has other weights than this workspace was created with. Copy those here."
            )
        return encoder

    @cached_property
    def dictionary(self) -> Dictionary:
        self._set_thread_count()
        return ray.get(self.dictionary_reference)

    def _set_thread_count(self) -> None:
        import torch

        torch.set_num_threads(self.thread_count)

    def get_or_load_model[T](self, key: Hashable, load: Callable[[], T]) -> T:
        if key not in self._model_cache:
            self._model_cache[key] = load()
        return self._model_cache[key]

    def read_array(self, path: Path) -> np.ndarray:
        if isinstance(array_or_error := ray.get(self.array_server.read.remote(path)), Exception):
            raise array_or_error
        return array_or_error

    def require_files(self, files: Iterable[str]) -> None:
        for file in files:
            if "://" not in file and not os.access(file, os.R_OK):
                raise UserError(f"{file} cannot be read. Every node needs the sources at the same paths.")

    def report_progress(self, completed_count: int) -> None:
        """Do nothing: the driver reports progress per result."""


class RayWorker:
    """The callable that Ray Data maps over task rows.

    Rows contain pickles, because a result consists of several tables and arrays. The pickles are never stored.
    """

    def __init__(self, pickled_function: bytes, models: WorkerModels, driver_version: str) -> None:
        # The constructor must not raise, or Ray would restart the worker indefinitely.
        self._pickled_function, self._models, self._driver_version = pickled_function, models, driver_version

    @cached_property
    def _shard_function(self) -> ShardFunction[Any, Any]:
        if get_package_version() != self._driver_version:
            raise UserError(
                f"louvre is at {get_package_version()} here, not {self._driver_version}. Install the same version."
            )
        return pickle.loads(self._pickled_function)

    def __call__(self, row: dict[str, Any]) -> dict[str, Any]:
        outcome: list[Any] | LouvreError
        try:
            outcome = list(self._shard_function(self._models, pickle.loads(row["items"])))
        except (LouvreError, OSError) as error:  # Returned, or Ray would wrap it in a traceback.
            error_type = type(error) if isinstance(error, LouvreError) else LouvreError
            outcome = error_type(f"On the Ray worker at {socket.gethostname()}: {error}")
        return {"outcome": pickle.dumps(outcome)}
