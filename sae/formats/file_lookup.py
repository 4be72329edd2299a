"""Resolving a path or a Hugging Face id to one weights file."""

import posixpath
import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from sae.errors import ModelUnavailableError, UserError, summarize_error
from sae.hub import enforce_hub_timeout

_SUFFIXES = (".safetensors", ".pt", ".pth", ".bin", ".ckpt")
# Stems of the other files that the libraries' trainers save with the weights.
_TRAINER_FILE_PATTERN = re.compile(r"(.*_)?state|sparsity|activation_whitening|(optimizer|lr_scheduler)(_\d+)?")
_CONFIG_FILE_NAMES = ("cfg.json", "config.json", "activation_scaler.json", "activation_whitening.safetensors")
_HUB_ID_PATTERN = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def find_weights_file(location: str, subfolder: str) -> Path:
    """Return the weights file under `subfolder` of `location`. For a hub id, download it and its configuration."""
    path = Path(location).expanduser()
    if path.is_file():
        if subfolder:
            raise UserError(f"{location} is a file, so it has no subfolder {subfolder}. Leave out --subfolder.")
        return path
    if path.is_dir():
        return _find_in_directory(path, location, subfolder)
    if not is_hub_id(location):
        raise UserError(
            f"{location} does not exist. Give a directory, a weights file or a Hugging Face id (owner/name)."
        )
    return _download_weights(location, subfolder)


def is_hub_id(location: str) -> bool:
    """Return whether `location` has the form owner/name, without the suffix of a weights file."""
    return bool(_HUB_ID_PATTERN.fullmatch(location)) and Path(location).suffix not in _SUFFIXES


def get_run_config_path(weights_path: Path | PurePosixPath) -> str:
    """Return the path of dictionary_learning's configuration, relative to the directory of `weights_path`."""
    return "../config.json" if weights_path.parent.name == "checkpoints" else "config.json"


def _find_in_directory(directory: Path, location: str, subfolder: str) -> Path:
    names = (path.relative_to(directory).as_posix() for path in directory.rglob("*") if path.is_file())
    return directory / _select_weights_file(names, location, subfolder)


def _select_weights_file(names: Iterable[str], location: str, subfolder: str) -> PurePosixPath:
    candidates = [
        path
        for path in map(PurePosixPath, sorted(names))
        if path.is_relative_to(subfolder)
        and path.suffix in _SUFFIXES
        and not _TRAINER_FILE_PATTERN.fullmatch(path.stem)
        and not any(component.startswith(".") for component in path.parts)
    ]
    # Weights in subdirectories of a final save are its intermediate checkpoints.
    directories = {path.parent for path in candidates}
    candidates = [path for path in candidates if directories.isdisjoint(path.parent.parents)]
    search_path = PurePosixPath(location, subfolder)
    if not candidates:
        raise UserError(
            f"{search_path} contains no weights file ({', '.join(_SUFFIXES)}). Check the path and --subfolder."
        )
    if len(candidates) > 1:
        file_list = ", ".join(map(str, candidates[:4])) + (", ..." if len(candidates) > 4 else "")
        raise UserError(
            f"{search_path} contains {len(candidates)} weights files ({file_list}). Name one with --subfolder."
        )
    return candidates[0]


@enforce_hub_timeout()
def _download_weights(repository: str, subfolder: str) -> Path:
    from huggingface_hub import hf_hub_download, list_repo_files, snapshot_download

    try:
        names = list_repo_files(repository)
    except Exception as error:  # The hub client does not wrap its transport's exceptions.
        try:
            snapshot_directory = Path(snapshot_download(repository, local_files_only=True, allow_patterns=[]))
        except OSError, ValueError:
            raise _build_download_error(repository, error) from error
        return _find_in_directory(snapshot_directory, f"The downloaded part of {repository}", subfolder)

    weights_path = _select_weights_file(names, repository, subfolder)
    config_names = {
        posixpath.normpath(weights_path.parent / name)
        for name in (*_CONFIG_FILE_NAMES, get_run_config_path(weights_path))
    }
    try:
        # Weights last, so that an interrupted download never leaves them in the cache without their settings.
        for name in sorted(config_names.intersection(names)):
            hf_hub_download(repository, name)
        return Path(hf_hub_download(repository, str(weights_path)))
    except Exception as error:
        raise _build_download_error(repository, error) from error


def _build_download_error(repository: str, error: Exception) -> ModelUnavailableError:
    return ModelUnavailableError(
        f"{repository} is not a path here and could not be downloaded ({summarize_error(error)}). "
        "Check the name, or download it yourself and give the directory."
    )
