"""Worker process that searches the image index. It loads FAISS, and never torch."""

from dashboards.workers.protocol import serve_requests
from interp.results.image_search import find_nearest_images


def find_similar_images(path: str, vector: list[float], limit: int, cache_key: object) -> list[tuple[str, float]]:
    """Return the `limit` images nearest to `vector`. `cache_key` only invalidates the server's cached replies."""
    return find_nearest_images(path, vector, limit)


if __name__ == "__main__":
    serve_requests(lambda progress: {"find_similar_images": find_similar_images})
