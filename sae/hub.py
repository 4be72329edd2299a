"""Locating, downloading and hashing a pretrained model's files, in a local directory or on the Hugging Face hub."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import Any

from sae.errors import ModelUnavailableError, summarize_error
from sae.space import EncoderSpec

# No pickled weights: loading those can run code.
_CONFIG_PATTERNS = ("*.json", "*.txt", "*.jinja", "*.model")
_OPEN_CLIP_WEIGHTS = ("open_clip_model.safetensors", "open_clip_pytorch_model.safetensors")
_DEFAULT_WEIGHTS = ("model.safetensors", "model-*-of-*.safetensors", "diffusion_pytorch_model.safetensors")
_MIN_TIMEOUT_SECONDS = 30
_MAX_TIMEOUT_SECONDS = 86_400
"""The socket layer raises `OverflowError` for a timeout of over 24 days."""


def select_weight_files(names: Iterable[str], library: str = "") -> list[str]:
    """Return the file `names` that `library` loads. A repository may hold the same weights in several files."""
    paths = sorted(PurePosixPath(name) for name in names if name.endswith(".safetensors"))
    for pattern in (*_OPEN_CLIP_WEIGHTS, *_DEFAULT_WEIGHTS) if library == "open_clip" else _DEFAULT_WEIGHTS:
        if matches := [str(path) for path in paths if path.match(pattern)]:
            return matches
    return [str(path) for path in paths]


def find_cached_model(model: str, subfolder: str = "", revision: str | None = None, library: str = "") -> Path | None:
    """Return the root directory of `model` if it is complete on this machine, without using the network.

    Other libraries cache single files and no listing of the repository, so a snapshot without one is not trusted.
    """
    if (root := Path(model).expanduser()).is_dir():
        return root if _list_weight_files(root / subfolder, library) else None
    with suppress(OSError, ValueError):
        if weight_files := select_weight_files(_list_repository(model, subfolder, revision), library):
            return _find_snapshot(model, revision, _build_file_filter(subfolder, weight_files))
    return None


def find_partial_model(model: str, revision: str | None = None) -> Path | None:
    """Return the local directory or cached snapshot of `model`, complete or not, without using the network."""
    if (root := Path(model).expanduser()).is_dir():
        return root
    with suppress(OSError, ValueError):
        return _find_snapshot(model, revision, {"allow_patterns": []})
    return None


def download_model(
    model: str, subfolder: str = "", revision: str | None = None, library: str = "", *, error_hint: str
) -> Path:
    """Return the root directory of `model`, downloading what `library` needs. `error_hint` is appended to errors."""
    if root := find_cached_model(model, subfolder, revision, library):
        return root
    if Path(model).expanduser().is_dir():
        raise _build_no_weights_error(model, error_hint)
    root = find_partial_model(model, revision)
    if root and _list_weight_files(root / subfolder, library) and not _is_hub_reachable(model):
        return root
    # This also caches the listing.
    root = Path(download_snapshot(model, error_hint, revision=revision, **_build_file_filter(subfolder)))
    if weight_files := select_weight_files(_list_repository(model, subfolder, root.name), library):
        download_snapshot(model, error_hint, revision=root.name, **_build_file_filter(subfolder, weight_files))
    if not _list_weight_files(root / subfolder, library):
        raise _build_no_weights_error(model, error_hint)
    return root


def get_download_size(
    model: str, subfolder: str = "", revision: str | None = None, library: str = "", *, error_hint: str
) -> int:
    """Return the bytes that `download_model` would download for a model that is not cached, or raise as it would."""
    from huggingface_hub.utils import disable_progress_bars

    if Path(model).expanduser().is_dir():
        raise _build_no_weights_error(model, error_hint)
    file_filter = _build_file_filter(subfolder, [str(PurePosixPath(subfolder, "*.safetensors"))])
    with disable_progress_bars():
        files = download_snapshot(model, error_hint, revision=revision, dry_run=True, **file_filter)
    if not (weight_files := select_weight_files((file.filename for file in files), library)):
        raise _build_no_weights_error(model, error_hint)
    required_files = [
        file for file in files if file.filename in weight_files or not file.filename.endswith(".safetensors")
    ]
    return sum(file.file_size for file in required_files if file.will_download)


def _is_hub_reachable(model: str) -> bool:
    """Send one request about `model`. Listing its files would retry for 23 s before it fails."""
    from httpx2 import HTTPError
    from huggingface_hub import model_info

    try:
        with enforce_hub_timeout():
            model_info(model)
    except HTTPError, OSError:
        return False
    return True


def _list_repository(model: str, subfolder: str, revision: str | None) -> list[str]:
    """Return the paths directly inside `subfolder` in the cached listing of `model`; empty without a listing."""
    from huggingface_hub import get_cached_repo_tree
    from huggingface_hub.errors import CachedRepoTreeNotFoundError

    try:
        files = get_cached_repo_tree(model, revision=revision)
    except CachedRepoTreeNotFoundError:
        return []
    return [file.path for file in files if PurePosixPath(file.path).parent == PurePosixPath(subfolder)]


def _find_snapshot(model: str, revision: str | None, file_filter: dict[str, Any]) -> Path:
    """Return the cached snapshot of `model`. Raise `OSError` if it lacks a file that passes `file_filter`."""
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(model, revision=revision, local_files_only=True, **file_filter))


def _list_weight_files(directory: Path, library: str) -> list[Path]:
    names = select_weight_files((path.name for path in directory.glob("*.safetensors")), library)
    return [directory / name for name in names]


def download_snapshot(model: str, error_hint: str, **options: Any) -> Any:
    """Call `snapshot_download` with a timeout. On failure raise `ModelUnavailableError`, ending with `error_hint`."""
    from huggingface_hub import snapshot_download

    try:
        with enforce_hub_timeout():
            return snapshot_download(model, **options)
    except Exception as error:  # The hub client does not wrap its transport's exceptions.
        raise ModelUnavailableError(f"Could not download {model} ({summarize_error(error)}). {error_hint}") from error


@contextmanager
def enforce_hub_timeout() -> Iterator[None]:
    """Apply a timeout to every hub request in the block. The client sets one for downloads, but not for listings."""
    from huggingface_hub import constants, get_session

    timeout = max(_MIN_TIMEOUT_SECONDS, constants.HF_HUB_DOWNLOAD_TIMEOUT)

    def set_timeouts(request: Any) -> None:
        timeouts = request.extensions["timeout"].items()
        request.extensions["timeout"] = {
            phase: min(seconds or timeout, _MAX_TIMEOUT_SECONDS) for phase, seconds in timeouts
        }

    # A hook, since the client passes `timeout=None` itself, and a new client would lose a user's proxy settings.
    hooks = get_session().event_hooks["request"]
    hooks.append(set_timeouts)
    try:
        yield
    finally:
        hooks.remove(set_timeouts)


def _build_no_weights_error(model: str, error_hint: str) -> ModelUnavailableError:
    return ModelUnavailableError(f"{model} has no weights in safetensors format. {error_hint}")


def hash_file(path: Path) -> str:
    """Return the SHA-256 of the file at `path`, in hexadecimal."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def hash_weights(directory: Path, library: str = "") -> str:
    """Return a SHA-256 over the hashes of the weight files in `directory` that `library` loads."""
    return _combine_hashes(map(hash_file, _list_weight_files(directory, library)))


def hash_all_weights(directory: Path) -> str:
    """Return a SHA-256 over the hashes of every safetensors file in `directory`, whichever variant is loaded."""
    return _combine_hashes(map(hash_file, sorted(directory.glob("*.safetensors"))))


def identify_weights(root: Path, spec: EncoderSpec) -> str:
    """Return `Space.weights` for the encoder at `root`: `spec.weights` if that names its files, else their hash."""
    weights_hash = hash_weights(root / spec.subfolder, spec.library)
    if spec.weights not in ("", weights_hash) and spec.weights == _hash_repository_weights(root, spec.subfolder):
        return spec.weights
    return weights_hash


def _hash_repository_weights(root: Path, subfolder: str) -> str:
    """Return a SHA-256 over the hashes of every safetensors file in `subfolder` of the model at `root`.

    Spaces of format versions 1 to 3 record this hash. For a file of a hub snapshot that was not downloaded, the
    cached listing supplies the hash.
    """
    hashes = {path.name: hash_file(path) for path in (root / subfolder).glob("*.safetensors")}
    if root.parent.name == "snapshots" and (listing := root.parents[1] / "trees" / f"{root.name}.json").exists():
        # `get_cached_repo_tree` omits the hashes.
        for name, entry in json.loads(listing.read_bytes())["files"].items():
            path = PurePosixPath(name)
            if path.suffix == ".safetensors" and path.parent == PurePosixPath(subfolder):
                hashes.setdefault(path.name, entry.get("lfs_sha256", ""))
    return _combine_hashes(hashes[name] for name in sorted(hashes))


def _combine_hashes(hashes: Iterable[str]) -> str:
    return hashlib.sha256(bytes.fromhex("".join(hashes))).hexdigest()


def silence_transformers() -> None:
    """Disable transformers' warnings and progress bars. The caller must check for missing weights itself."""
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()


def _build_file_filter(subfolder: str, weight_files: Iterable[str] = ()) -> dict[str, Any]:
    """Return the `snapshot_download` arguments that select the configuration in `subfolder`, and `weight_files`."""
    patterns = [*(str(PurePosixPath(subfolder, pattern)) for pattern in _CONFIG_PATTERNS), *weight_files]
    if subfolder:
        # Diffusers repositories keep an encoder's preprocessing in a directory beside it.
        return {"allow_patterns": [*patterns, "image_processor/*.json"]}
    return {"allow_patterns": patterns, "ignore_patterns": ["*/*"]}
