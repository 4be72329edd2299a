"""The analyses, and the jobs that run them over a workspace. Start from `interp.Workspace`."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from interp.api import Workspace

__all__ = ["Workspace"]


def __getattr__(name: str) -> Any:
    # Imported lazily, so that `louvre --help` and the FAISS worker load only the modules that they use.
    if name == "Workspace":
        from interp.api import Workspace

        return Workspace
    raise AttributeError(name)
