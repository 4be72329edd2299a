"""The output paths of a report, and writing all of its files or none."""

import json
import os
from collections.abc import Collection, Mapping
from pathlib import Path

from interp.workspace.atomic_files import write_bytes
from interp.workspace.outputs import check_outputs, compute_digest, is_unedited_output, protect_outputs, record_output
from sae.errors import UserError

_LEGACY_HASH_FILE_NAME = ".louvre-report.json"
"""The file in which release 0.4 recorded the hashes of a report's files."""
_UNSUPPORTED_SUFFIXES = {".pdf", ".docx", ".md", ".txt", ".tex", ".csv", ".json", ".svg", ".png", ".zip"}


class ReportDestination:
    """A directory receives `report.html` and the other files. `NAME.html` puts those in `NAME-files`.

    A file that is not an unedited output is replaced only with `force`, and never deleted.
    """

    def __init__(self, output: Path, *, force: bool = False) -> None:
        suffix = "" if output.is_dir() else output.suffix.lower()
        if suffix in _UNSUPPORTED_SUFFIXES:
            raise UserError(f"A report is HTML, not {suffix}. Pass -o a directory, or a file name ending in .html.")
        is_html_path = suffix in (".html", ".htm")
        self.page_path = output if is_html_path else output / "report.html"
        self.directory = output.with_name(f"{output.stem}-files") if is_html_path else output
        self._force = force
        self._migrate_legacy_hashes()
        self._check_paths([self.page_path, self.directory / "methods.txt"])

    def _migrate_legacy_hashes(self) -> None:
        """Record the files that match the legacy hash file as outputs, and delete it."""
        hash_file = self.directory / _LEGACY_HASH_FILE_NAME
        if not hash_file.is_file():
            return
        try:
            digests_by_name = {name: list(digests) for name, digests in json.loads(hash_file.read_bytes()).items()}
        except ValueError, TypeError, AttributeError:
            return  # Without valid hashes, the files count as the user's.
        for path in [self.page_path, *self.directory.glob("methods.*"), *self._list_tables_and_figures()]:
            name = Path(os.path.relpath(path, self.directory)).as_posix()
            if path.is_file() and (digest := compute_digest(path)) in digests_by_name.get(name, []):
                record_output(path, digest)
        hash_file.unlink()

    def _list_tables_and_figures(self) -> list[Path]:
        return [*self.directory.glob("figures/[!.]*"), *self.directory.glob("tables/[!.]*")]

    def _check_paths(self, paths: Collection[Path]) -> None:
        for path in paths:
            if parent_file := next((parent for parent in path.parents if parent.is_file()), None):
                raise UserError(f"{parent_file} is a file, but the report needs a directory. Pass another path to -o.")
        check_outputs(paths, force=self._force)

    def write_files(self, page: bytes, companion_files: Mapping[str, bytes]) -> None:
        """Write `page` and `companion_files`, or nothing if one would overwrite a user's file.

        Unedited tables and figures that only the previous report had are deleted.
        """
        files = {self.directory / name: file_bytes for name, file_bytes in companion_files.items()} | {
            self.page_path: page
        }
        self._check_paths(files)
        with protect_outputs(files, force=self._force):
            for path, file_bytes in files.items():
                write_bytes(path, file_bytes)
        for path in self._list_tables_and_figures():
            if path not in files and path.is_file() and is_unedited_output(path):
                path.unlink()
