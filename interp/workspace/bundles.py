"""Bundles: a dictionary's directory without its codes, for use in other workspaces."""

import shutil
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from pydantic import BaseModel

from interp.workspace.atomic_files import write_bytes
from interp.workspace.checksums import LOCK_DIRECTORY
from interp.workspace.dictionaries import DictionaryStore
from interp.workspace.parquet import TableFile
from sae.errors import UserError

if TYPE_CHECKING:
    from sae.dictionary import Dictionary

HEADER_FILE = "bundle.json"
BUNDLE_VERSION = 2
"""The last workspace format that changed a bundle's contents. Every release since that format can read it."""


class BundleHeader(BaseModel):
    """The contents of `bundle.json`."""

    format_version: int = BUNDLE_VERSION
    preset: str
    dictionary: str
    """The dictionary id, which is compared with the hash of the weights to detect corruption."""


class Bundle(DictionaryStore):
    """A dictionary store in an exported directory, with a header file and a taxonomy table."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.taxonomy = TableFile(path / "taxonomy.parquet")
        self._header_path = path / HEADER_FILE

    def exists(self) -> bool:
        return self._header_path.exists()

    @cached_property
    def dictionary(self) -> Dictionary:
        """The dictionary, without an id check: the user names the directory, so the id is in the header."""
        from sae.dictionary import Dictionary

        return Dictionary.load(self.weights_path)

    def read_header(self) -> BundleHeader:
        """Return the header. Raise `UserError` if its format version is above `BUNDLE_VERSION`."""
        header = BundleHeader.model_validate_json(self._header_path.read_bytes())
        if header.format_version > BUNDLE_VERSION:
            raise UserError(f"{self.path} was written by a newer louvre. Upgrade louvre to use it.")
        return header

    def write_header(self, header: BundleHeader) -> None:
        """Delete the lock files and write `header`. Call this last: a directory without a header is not a bundle."""
        shutil.rmtree(self.path / LOCK_DIRECTORY, ignore_errors=True)
        write_bytes(self._header_path, header.model_dump_json(indent=2).encode())
