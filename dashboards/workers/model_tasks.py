"""Worker process for the tasks that need a model. Images are transferred as base64."""

import io
from base64 import b64decode, b64encode
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

from PIL import Image

from dashboards.workers.protocol import serve_requests
from interp.api import Workspace
from interp.corpus.original_images import MIN_DECODED_SIDE, open_original
from interp.corpus.sources.locations import Location
from interp.figures.heat import overlay
from interp.progress import Progress
from sae.errors import UserError
from sae.images import UnreadableImageError, read_image
from steering.styles import StyleProfile

ImageReference = dict[str, Any]
"""An `image_id`, the `files` that may contain it, and the fallback `data` to use if none does."""


def encode_upload(workspace: Workspace, progress: Progress, data: str) -> dict[str, Any]:
    """Decode the uploaded file `data`, and return its reduced image, embedding and codes."""
    try:
        image = read_image(b64decode(data), MIN_DECODED_SIDE)
    except UnreadableImageError as error:
        raise UserError(f"This file cannot be used ({error}). Try a JPEG, PNG or WebP image.") from error
    embedding, codes = workspace.encode_image(image)
    image.thumbnail((MIN_DECODED_SIDE, MIN_DECODED_SIDE))
    return {"data": _encode_webp(image), "embedding": embedding.tolist(), "codes": codes.to_dict("list")}


def render_heat_maps(
    workspace: Workspace, progress: Progress, image_references: list[ImageReference], concepts: list[int]
) -> dict[str, Any]:
    """Return an overlay for each pair of `image_references` and `concepts`, grouped by image."""
    overlays, is_exact = [], True
    with progress.task("Mapping", len(image_references)) as report_progress:
        for completed_count, image_reference in enumerate(image_references, 1):
            image = _load_image(image_reference)
            heat_maps = workspace.heat_maps(image, concepts)
            overlays += [
                _encode_webp(overlay(image, heat_map, stretched=heat_maps.stretched)) for heat_map in heat_maps.values
            ]
            is_exact &= heat_maps.exact
            report_progress(completed_count)
    return {"overlays": overlays, "exact": is_exact}


def render_strength_sweep(
    workspace: Workspace, progress: Progress, concept: int, peak: float
) -> list[tuple[float, str]]:
    """Return (strength, image) pairs for `concept`. `peak` only invalidates replies cached for another index."""
    return [(alpha, _encode_webp(image)) for alpha, image in workspace.strength_sweep(concept).items()]


def steer_image(
    workspace: Workspace, progress: Progress, image_reference: ImageReference, style: str, size: int
) -> str:
    """Return the image steered by `style`, a TOML profile, at `size` pixels."""
    return _encode_webp(workspace.steer(_load_image(image_reference), StyleProfile.from_toml(style), size=size))


def search_concepts(workspace: Workspace, progress: Progress, text: str, limit: int) -> list[int]:
    """Return the ids of the `limit` concepts nearest to `text`."""
    return workspace.search_concepts(text, limit).concept.tolist()


def _load_image(image_reference: ImageReference) -> Image.Image:
    locations = [Location(*fields) for fields in image_reference["files"]]
    return open_original(image_reference["image_id"], locations, b64decode(image_reference["data"]))


def _encode_webp(image: Image.Image) -> str:
    buffer = io.BytesIO()
    image.save(buffer, "WEBP", quality=92)
    return b64encode(buffer.getvalue()).decode()


def create_tasks(progress: Progress) -> dict[str, Callable[..., Any]]:
    @lru_cache(maxsize=1)
    def open_workspace(path: str, dictionary: str) -> Workspace:
        """Return a cached workspace, which retains the models that it has loaded."""
        return Workspace(path, dictionary=dictionary, progress=progress, auto_refresh=False)

    def run_task(task: Callable[..., Any], path: str, dictionary: str, **arguments: Any) -> Any:
        return task(open_workspace(path, dictionary), progress, **arguments)

    return {
        task.__name__: partial(run_task, task)
        for task in (encode_upload, render_heat_maps, render_strength_sweep, steer_image, search_concepts)
    }


if __name__ == "__main__":
    serve_requests(create_tasks)
