"""The significance threshold and the sentence type that all analyses report with. Imports no pandas."""

from typing import Literal, NamedTuple

DISCOVERY_Q = 0.05
"""The false discovery rate: a result is a discovery if its q-value is below this."""


class Sentence(NamedTuple):
    """A row of the findings table."""

    section: str
    cohort: str | None
    level: Literal["finding", "note", "missing"]
    text: str
