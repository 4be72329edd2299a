"""One cohort's part of an audit. Figures read only this, so that none can mix two cohorts."""

from collections.abc import Callable

import pandas as pd

from interp.audit.tables import Audit
from interp.text import format_count

LinkResolver = Callable[[str], str | None]
_RELEASE_ORDER_COLUMNS = ["year", "group"]


class CohortView:
    """An audit filtered to `cohort`: `view["drift"]` has only its rows. None selects the generators in no cohort.

    `link` maps a generator's name to the URL of its page, or to None.
    """

    def __init__(self, audit: Audit, cohort: str | None, link: LinkResolver = lambda name: None) -> None:
        self.audit, self.cohort, self.link = audit, cohort, link
        self._tables: dict[str, pd.DataFrame] = {}
        self.names: list[str] = self["generators"].sort_values(_RELEASE_ORDER_COLUMNS)["group"].tolist()
        """The generators, in order of release."""
        self.paired = bool(self["cohorts"]["paired"].all())

    def __getitem__(self, name: str) -> pd.DataFrame:
        if name not in self._tables:
            table = self.audit[name]
            if "cohort" in table:
                table = table[table["cohort"].isna() if self.cohort is None else table["cohort"].eq(self.cohort)]
            elif "group" in table:
                table = table[table["group"].isin(self.names) & table["kind"].isin(["generated", "unknown"])]
            self._tables[name] = self.audit.join_labels(table).reset_index(drop=True)
        return self._tables[name]

    @property
    def title(self) -> str:
        if self.cohort is None:
            return "In no cohort"
        return "Unpaired images" if self.cohort == "unpaired" and not self.paired else f"Cohort “{self.cohort}”"

    @property
    def size(self) -> str:
        facts = [
            format_count(len(self.names), "generator"),
            format_count(int(self["generators"]["n_images"].sum()), "image"),
        ]
        if self.cohort is not None:
            prompt_count = int(self["cohorts"]["n_prompts"].iloc[0])
            facts.append(format_count(prompt_count, "shared prompt") if self.paired else "not matched by prompt")
        return " · ".join(facts)

    @property
    def peers(self) -> str:
        return "the cohort’s other generators" + (" on the same prompts" if self.paired else "")

    def get_reference_name(self, reference_kind: str) -> str:
        """Return the display name of the `reference_kind` ("photo" or "artwork") reference, which may be any groups."""
        selectors = self.audit.methods["options"][reference_kind]
        default_name = {"photo": "photographs", "artwork": "artworks"}[reference_kind]
        return (
            default_name
            if not selectors
            else selectors[0]
            if len(selectors) == 1
            else f"{selectors[0]} and {len(selectors) - 1} more"
        )

    def get_top_shifts(self, earlier_release: str, later_release: str, limit: int) -> pd.DataFrame:
        """Return up to `limit` concepts each shed and gained from `earlier_release` to `later_release`, by rank."""
        table = self["shifts"]
        table = (
            table[table["a"].eq(earlier_release) & table["b"].eq(later_release)]
            .dropna(subset="rank")
            .sort_values("rank")
        )
        return table.groupby(table["effect"] > 0).head(limit)


def views(audit: Audit, link: LinkResolver = lambda name: None) -> list[CohortView]:
    """Return a view per cohort of `audit`, largest first, then one for the generators in no cohort, if any."""
    cohort_views = [CohortView(audit, cohort, link) for cohort in [*audit["cohorts"]["cohort"], None]]
    return [view for view in cohort_views if view.names]
