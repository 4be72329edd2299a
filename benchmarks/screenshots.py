"""Regenerate the screenshots in docs/images from a workspace created by `louvre demo`.

python benchmarks/screenshots.py WORKSPACE [--output docs/images]
"""

import argparse
import io
from pathlib import Path

from PIL import Image

from interp import Workspace
from tests.support.browser import IS_SETTLED_SCRIPT, open_browser_page, start_server

WIDTH = 1366


def get_views(workspace: Workspace) -> dict[str, tuple[str, int]]:
    """Return each screenshot's URL and height. The concept is the rendered one with the highest label score."""
    concepts = workspace.read().concepts.dropna(subset=["prototype", "category"])
    concept = concepts.sort_values(["score", "confidence"], ascending=False).concept.iloc[0]
    return {
        "concepts": ("concepts", 755),
        "concept": (f"concept?id={concept}", 1020),
        "map": ("concepts?view=map", 1040),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workspace", type=Workspace)
    parser.add_argument("--output", type=Path, default=Path(__file__).parents[1] / "docs/images")
    arguments = parser.parse_args()
    if not arguments.workspace.status().synthetic:
        parser.error("These screenshots are published, so they must show the built-in sample. Run `louvre demo`.")
    arguments.output.mkdir(parents=True, exist_ok=True)
    with start_server(arguments.workspace.path) as (_, port), open_browser_page() as page:
        for name, (url, height) in get_views(arguments.workspace).items():
            page.set_viewport_size({"width": WIDTH, "height": height})
            page.goto(f"http://127.0.0.1:{port}/{url}")
            page.wait_for_function(IS_SETTLED_SCRIPT)
            page.evaluate("document.fonts.ready")
            Image.open(io.BytesIO(page.screenshot())).save(arguments.output / f"{name}.webp", quality=80, method=6)
            print(arguments.output / f"{name}.webp")
