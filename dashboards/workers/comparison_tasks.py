"""Worker process that tests two groups. It reads every record, which would increase the server's memory use."""

from typing import Any

from dashboards.workers.protocol import serve_requests
from interp.api import Workspace
from interp.profiles.selectors import Selector


def compare_groups(
    path: str, dictionary: str, a: Selector, b: Selector, cohort: str | None, state: object
) -> dict[str, Any]:
    """Return the comparison of the groups `a` and `b`. `state` only invalidates the server's cached replies."""
    workspace = Workspace(path, dictionary=dictionary, auto_refresh=False)
    comparison = workspace.compare(a, b, all_concepts=True, cohort=cohort)
    table = comparison.concepts.astype(object)
    return {
        "concepts": table.where(table.notna(), None).to_dict("list"),
        "more": [rows.concept[rows.discovery].tolist() for rows in (comparison.shed, comparison.gained)],
        "q": comparison.summary["q"],
        "notes": comparison.notes,
    }


if __name__ == "__main__":
    serve_requests(lambda progress: {"compare": compare_groups})
