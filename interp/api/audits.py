"""Auditing generators' default styles, writing the report, and comparing groups."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from interp.api.core import PathLike, WorkspaceBase
from interp.pipeline.refresh import apply_catalog_edits, refresh_dependencies, refresh_stage
from interp.progress import Outcome

if TYPE_CHECKING:
    from interp.audit.tables import Audit
    from interp.profiles.comparison import Comparison, GroupProfile
    from interp.profiles.selectors import Selector


class AuditMixin(WorkspaceBase):
    def audit(
        self,
        *,
        all_concepts: bool = False,
        photo: Sequence[str] = (),
        artwork: Sequence[str] = (),
        reencode: bool | None = None,
        seed: int = 0,
    ) -> Outcome:
        """Run every analysis of the generators, unless the stored audit has the same inputs.

        `photo` and `artwork` name the groups that serve as references; by default, all images of that kind.
        """
        from interp.audit.inputs import AuditOptions
        from interp.audit.run import run_audit

        options = AuditOptions(all_concepts, photo, artwork, reencode, seed)
        context = self._create_context()
        refresh_dependencies(context, "audit")
        return run_audit(context, options)

    def refresh_audit(self) -> None:
        """Run the audit if there is none, or rerun it with its stored options if its inputs have changed."""
        context = self._create_context()
        apply_catalog_edits(context)
        refresh_stage(context, "audit")

    def read_audit(self) -> Audit:
        """Return the stored audit's tables and methods, which `interp.audit.tables` describes."""
        from interp.audit.inputs import read_audit

        return read_audit(self._create_context())

    def compare(
        self,
        a: Selector,
        b: Selector,
        *,
        profile: str = "aesthetic",
        all_concepts: bool = False,
        cohort: str | None = None,
    ) -> Comparison:
        """Return the concepts that `b` has less or more of than `a`, in the "aesthetic" or the "style" `profile`.

        `a` and `b` are each the name of a group, movement, family or kind, "COLUMN=VALUE", or a mapping of columns to
        values. Generators are paired on their shared prompts in `cohort`, by default the prompt set with the most.
        """
        from interp.profiles.queries import compare_groups

        self._refresh_stage("index")
        return compare_groups(self._create_context(), a, b, profile, all_concepts, cohort)

    def group_profile(self, group: Selector, *, all_concepts: bool = False, cohort: str | None = None) -> GroupProfile:
        """Return the aesthetic profile of `group` with intervals, and its style profile with survival rates."""
        from interp.profiles.queries import profile_group

        self._refresh_stage("index")
        return profile_group(self._create_context(), group, all_concepts, cohort)

    def report(self, output: PathLike | None = None, *, force: bool = False) -> Outcome:
        """Write the audit as one HTML file, with tables and figures beside it. The audit is refreshed first.

        `output` is a directory, or a file name ending in .html. The outcome's details hold the page's `path`.
        """
        from interp.display.report import resolve_report_destination, write_report

        # Validate `output` first, because the audit is slow.
        report_destination = resolve_report_destination(
            self._create_context(), Path(output).expanduser().absolute() if output else None, force=force
        )
        self.refresh_audit()
        return write_report(self._create_context(), report_destination)
