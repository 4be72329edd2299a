"""The workspace that a page shows, its stage status, and notices about missing stages."""

import gc
import re
from dataclasses import dataclass, replace
from pathlib import Path
from threading import Lock
from typing import Any

import streamlit as st

from dashboards.collection import Collection
from dashboards.server_options import READ_ONLY_MESSAGE, parse_server_options
from interp.api import Workspace
from interp.pipeline.stages import STAGES
from interp.pipeline.status import Status
from interp.serving import DEFAULT_WORKSPACE_PATH, format_workspace_flag
from sae.errors import UserError
from sae.space import strip_directory

MAX_CACHED_SESSIONS = 2
_BASE_STAGES = ("add", "train")
"""The stages that create the images and the dictionary, which all other stages need."""

# For each stage, the messages for the states `missing` and `stale`.
_STAGE_MESSAGES = {
    "add": ("There are no images yet.", "Adding images has not finished."),
    "train": ("There is no dictionary of concepts yet.", ""),
    "index": ("The images have not been indexed by concept yet.", "Images have changed since they were indexed."),
    "profile": ("Groups have no profiles yet.", "The profiles are out of date."),
    "render": ("Concepts have no prototypes yet.", "Rendering prototypes has not finished."),
    "label": ("Concepts have no labels yet, so they go by number.", "Labelling has not finished."),
    "taxonomy": ("Concepts have no categories yet.", "Some labels have no category yet."),
    "audit": ("", "The audit is out of date."),
}


@dataclass(frozen=True)
class Session:
    workspace: Workspace
    """For queries only. Writes and model work must go through `acting`."""
    version: str
    status: Status
    collection: Collection
    dictionaries: list[dict[str, Any]]
    dictionary: str | None
    """The id of the displayed dictionary, or None if that is the workspace's current one."""
    read_only: bool = False

    def acting(self) -> Workspace:
        """Return the workspace for an edit or model work, or raise `UserError` if the server is read-only.

        This check enforces read-only mode; hiding a widget does not.
        """
        if self.read_only:
            raise UserError(READ_ONLY_MESSAGE)
        return self.workspace

    @property
    def has_images(self) -> bool:
        return self.status.get_stage_state("render") != "skipped"

    def has_results(self, stage: str) -> bool:
        """Return whether `stage` has results, even stale ones."""
        return any(
            stage_status.name == stage and stage_status.state in ("done", "stale")
            for stage_status in self.status.stages
        )

    def get_next_command(self) -> str:
        """Return the command that runs all remaining stages for the current dictionary."""
        return self.status.next + self._get_workspace_flag()

    def get_stage_command(self, stage: str) -> str:
        """Return the command that runs `stage`. Only `louvre run` can resume adding images."""
        if stage in _BASE_STAGES:
            return self.get_next_command()
        dictionary_flag = f" --dictionary {self.status.dictionary}" if self.dictionary else ""
        return f"louvre {stage}{self._get_workspace_flag()}{dictionary_flag}"

    def redact_sources(self, text: str) -> str:
        """Return `text`, with each source's path reduced to its name if the server is read-only."""
        for source in sorted(self.status.sources, key=len, reverse=True) if self.read_only else ():
            text = text.replace(source, strip_directory(source))
        return text

    def redact_path(self, uri: str) -> str:
        """Return `uri`, or only its last component if the server is read-only."""
        return strip_directory(uri) if self.read_only else uri

    def _get_workspace_flag(self) -> str:
        path = Path(self.status.workspace)
        return format_workspace_flag(
            DEFAULT_WORKSPACE_PATH if self.read_only or path == DEFAULT_WORKSPACE_PATH.resolve() else path
        )

    def require_stages(self, *stages: str) -> bool:
        """Return whether `add`, `train` and `stages` have results. If not, show the first that is missing."""
        required_names = {*_BASE_STAGES, *stages}
        missing_stage = next(
            (stage.name for stage in STAGES if stage.name in required_names and not self.has_results(stage.name)), None
        )
        if missing_stage:
            self.show_stage_notice(missing_stage)
        return not missing_stage

    def suggest_command(self, text: str, command: str, *, include_dictionary: bool = True) -> None:
        """Show `text` and the `louvre` `command` to run. `text` is Markdown: never pass workspace text."""
        command_line = (
            self.get_stage_command(command) if include_dictionary else f"louvre {command}{self._get_workspace_flag()}"
        )
        st.info(f"{text} Run {_format_code_span(command_line)}.")

    def show_stage_notice(self, *stages: str) -> None:
        """Show one notice about those of `stages` that are not done."""
        unfinished_stages = [stage for stage in self.status.stages if stage.name in stages and stage.state != "done"]
        lines = []
        for stage in unfinished_stages:
            if stage.state == "skipped":
                lines.append(stage.detail)
                continue
            missing_message, stale_message = _STAGE_MESSAGES[stage.name]
            message = stale_message if stage.state == "stale" else missing_message
            lines.append(f"{message} Run {_format_code_span(self.get_stage_command(stage.name))}.")
        if lines:
            st.info("  \n".join(dict.fromkeys(lines)))


def _format_code_span(text: str) -> str:
    """Return `text` as a Markdown code span that no character in `text` can close."""
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {' '.join(text.splitlines())} {fence}"


_sessions: dict[tuple[Path, str | None], Session] = {}
_sessions_lock = Lock()


def _load_latest_session(path: str, dictionary: str | None) -> Session:
    """Return the session for `path` and `dictionary`, which is shared until the workspace's version changes."""
    workspace = Workspace(path, dictionary=dictionary, auto_refresh=False)
    key, version = (workspace.path, dictionary), workspace.version()
    with _sessions_lock:
        # The previous session stays referenced until the new reader shares its unchanged tables.
        session = _sessions.pop(key, None)
        if session is None or session.version != version:
            if session:
                gc.collect()  # Frees earlier versions' tables that a reference cycle retains.
            # Read the status first, so that the tables are at least as new as it reports.
            status, dictionaries = workspace.status(), workspace.dictionaries()
            non_current_id = next(
                (row["id"] for row in dictionaries if row["id"] == status.dictionary and not row["current"]), None
            )
            session = Session(workspace, version, status, Collection(workspace.read()), dictionaries, non_current_id)
        _sessions[key] = session
        for evicted_key in list(_sessions)[:-MAX_CACHED_SESSIONS]:
            del _sessions[evicted_key]
    return session


def open_session() -> Session:
    """Load the workspace's current state, which pages then get from `current_session`."""
    options = parse_server_options()
    session = _load_latest_session(options.workspace, options.dictionary)
    if (requested_id := st.query_params.get("dictionary", session.status.dictionary)) != session.status.dictionary:
        if requested_id not in [row["id"] for row in session.dictionaries]:
            # Falling back would show a different concept under the same id.
            raise UserError("This address names a dictionary that is not in this workspace.")
        session = _load_latest_session(options.workspace, requested_id)
    st.session_state["session"] = session = replace(session, read_only=options.read_only)
    return session


def current_session() -> Session:
    """Return the session that `open_session` loaded for this run of the page."""
    session: Session = st.session_state["session"]
    return session
