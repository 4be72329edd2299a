"""The append-only SQLite store of label scores. A score applies only to the name that was tested."""

import json
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from interp.workspace.sqlite import Database

if TYPE_CHECKING:
    import pandas as pd

    from interp.workspace.dictionaries import DictionaryStore

WEAK_SCORE_THRESHOLD = 0.6
"""With 48 activating and 48 inactive images, an unrelated name reaches this AUROC about 5% of the time."""

_SCHEMA = """
CREATE TABLE scores (
    id INTEGER PRIMARY KEY,
    concept INTEGER NOT NULL,
    name TEXT NOT NULL,
    judge TEXT NOT NULL,
    score REAL NOT NULL,
    top_score REAL NOT NULL,
    control REAL,
    control_name TEXT,
    activating TEXT NOT NULL,
    inactive TEXT NOT NULL,
    created TEXT NOT NULL DEFAULT CURRENT_TIMESTAMP
)
"""


class Score(NamedTuple):
    concept: int
    name: str
    judge: str
    score: float
    """AUROC: the probability that the name fits an activating image better than an inactive one."""
    top_score: float
    """The AUROC on the top quartile of the activating images."""
    control: float | None = None
    """The AUROC of `control_name`, another concept's label, on the same images."""
    control_name: str | None = None
    activating: Sequence[str] = ()
    inactive: Sequence[str] = ()


class ScoreStore:
    """The label scores of one dictionary."""

    def __init__(self, dictionary_store: DictionaryStore) -> None:
        self._database = Database(dictionary_store.path / "scores.sqlite", _SCHEMA)

    def add_scores(self, scores: Iterable[Score]) -> None:
        rows = [(*score[:-2], json.dumps(list(score.activating)), json.dumps(list(score.inactive))) for score in scores]
        placeholders = ", ".join("?" * len(Score._fields))
        with self._database.open_transaction() as connection:
            connection.executemany(f"INSERT INTO scores ({', '.join(Score._fields)}) VALUES ({placeholders})", rows)

    def read_table(self, *, include_images: bool = False) -> pd.DataFrame:
        """Return each judge's latest score for each concept and name, oldest first.

        `include_images` adds the ids of the test images.
        """
        import pandas as pd

        columns = Score._fields if include_images else Score._fields[:-2]
        latest_ids_query = "SELECT max(id) FROM scores GROUP BY concept, name, judge"
        rows = self._database.fetch_rows(
            f"SELECT {', '.join(columns)} FROM scores WHERE id IN ({latest_ids_query}) ORDER BY id"
        )
        dtypes = dict.fromkeys(("name", "judge", "control_name"), "str") | {"concept": "int64"}
        table = pd.DataFrame(rows, columns=list(columns)).astype(
            dtypes | dict.fromkeys(("score", "top_score", "control"), "float64")
        )
        return table.assign(
            **{column: table[column].map(json.loads) for column in Score._fields[-2:] if include_images}
        )


def read_label_scores(dictionary_store: DictionaryStore) -> pd.DataFrame:
    """Return `concept`, `name`, `score` and `weak` for the newest score of each name. Join on `concept` and `name`."""
    table = ScoreStore(dictionary_store).read_table().drop_duplicates(["concept", "name"], keep="last")
    return table[["concept", "name", "score"]].assign(weak=table.score < WEAK_SCORE_THRESHOLD).reset_index(drop=True)
