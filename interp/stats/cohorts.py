"""Which generators can be compared, and on which prompts."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from interp.stats.cells import Cohort, compute_shuffle_order
from interp.stats.permutation import MIN_PROMPTS
from interp.stats.reporting import Sentence
from interp.text import format_count, format_list

DEFAULT_PROMPT_SET = "default"


def select_prompted_rows(records: pd.DataFrame) -> pd.DataFrame:
    """Return the generated `records` with a known prompt, sorted by cohort, group, prompt (a key) and image_id."""
    rows = records[records["kind"].eq("generated") & records["group"].notna()]
    rows = rows.assign(cohort=rows["prompt_set"].fillna(DEFAULT_PROMPT_SET))
    # A row with only a text takes the id that other rows of its set give that text, if they agree on one.
    ids = rows[["cohort", "prompt", "prompt_id"]].dropna().drop_duplicates()
    ids = ids.drop_duplicates(["cohort", "prompt"], keep=False)
    inferred_ids = rows[["cohort", "prompt"]].merge(ids, how="left")["prompt_id"].set_axis(rows.index)
    key = ("id " + rows["prompt_id"].fillna(inferred_ids)).fillna("text " + rows["prompt"])
    rows = rows.assign(prompt=key)[["cohort", "group", "prompt", "image_id"]].dropna()
    return rows.sort_values(list(rows.columns)).drop_duplicates(["cohort", "group", "image_id"])


def select_cohort_rows(rows: pd.DataFrame) -> pd.DataFrame:
    """Filter the `rows` of `select_prompted_rows` to generators with half of their set, on prompts that two have."""
    prompt_counts = rows.groupby(["cohort", "group"])["prompt"].transform("nunique")
    rows = rows[2 * prompt_counts >= rows.groupby("cohort")["prompt"].transform("nunique")]
    return rows[rows.groupby(["cohort", "prompt"])["group"].transform("nunique") >= 2]


class CohortPartition(NamedTuple):
    cohorts: list[Cohort]
    """The largest first."""
    single_generators: list[Cohort]
    """One for each generator that is in no cohort."""
    notes: list[Sentence]


def partition_into_cohorts(records: pd.DataFrame, codes: sparse.csr_array, seed: int) -> CohortPartition:
    """Partition generated `records` into cohorts. The index of `records` is each image's row of `codes`."""
    rows, notes = select_prompted_rows(records).rename_axis("row").reset_index(), []
    promptless_rows = records[~records.index.isin(rows["row"])].drop_duplicates(["group", "image_id"])
    promptless_rows = (
        promptless_rows[promptless_rows[["prompt", "prompt_id"]].isna().all(axis=1)].rename_axis("row").reset_index()
    )
    paired_rows = {}
    for name, set_rows in rows.groupby("cohort"):
        members = select_cohort_rows(set_rows)
        if members.empty:  # as when one generator ran a longer bank than all the others
            members = select_cohort_rows(set_rows[set_rows.groupby("prompt")["group"].transform("nunique") >= 2])
        if len(members):
            paired_rows[name] = members
        prompt_count = set_rows["prompt"].nunique()
        if len(
            excluded_counts := set_rows[~set_rows["group"].isin(members["group"])].groupby("group")["prompt"].nunique()
        ):
            excluded_names = format_list([f"{group} ({row_count:,})" for group, row_count in excluded_counts.items()])
            text = (
                f"Not compared within the prompt set {name}: {excluded_names}. A generator needs half of its "
                f"{format_count(prompt_count, 'prompt')}, and another generator to share them with. `louvre compare` "
                "takes any two."
            )
            notes.append(Sentence("scope", name if len(members) else None, "missing", text))
    cohorts = [Cohort.from_rows(name, members, codes, paired=True, seed=seed) for name, members in paired_rows.items()]
    cohorts += [
        Cohort.from_rows(name, members, codes, paired=False, seed=seed)
        for name, members in _find_unpaired_cohorts(promptless_rows, paired_rows, seed)
    ]
    cohorts.sort(key=lambda cohort: (not cohort.paired, -len(cohort.cell_generator)))

    used_rows = np.concatenate([np.empty(0, np.int64), *(cohort.image_row for cohort in cohorts)])
    compared_names = {name for cohort in cohorts for name in cohort.names}
    single_generators = []
    for name in sorted(set(records["group"]) - compared_names):
        group_rows = rows[rows["group"].eq(name)]
        group_rows = (
            group_rows.assign(prompt=group_rows["cohort"] + group_rows["prompt"])
            if len(group_rows)
            else promptless_rows[promptless_rows["group"].eq(name)]
        )
        single_generators.append(Cohort.from_rows(None, group_rows, codes, paired="cohort" in group_rows, seed=seed))
    if len(unused_counts := promptless_rows[~promptless_rows["row"].isin(used_rows)].groupby("group").size()):
        text = (
            "Images with no prompt that are not compared: "
            f"{format_list([f'{group} ({row_count:,})' for group, row_count in unused_counts.items()])}. An unpaired "
            f"analysis needs {MIN_PROMPTS} such images from each of two generators."
        )
        notes.append(Sentence("scope", None, "missing", text))
    return CohortPartition(cohorts, single_generators, notes)


def _find_unpaired_cohorts(
    promptless_rows: pd.DataFrame, paired_rows: dict[str, pd.DataFrame], seed: int
) -> Iterator[tuple[str, pd.DataFrame]]:
    """Yield the name and rows of each cohort among `promptless_rows`.

    A single generator without prompts is compared with the largest paired cohort, using one image per prompt.
    """
    for name, members in promptless_rows.groupby(promptless_rows["prompt_set"].fillna("")):
        members = members[members.groupby("group")["row"].transform("size") >= MIN_PROMPTS]
        generators = members["group"].unique()
        if (
            len(generators) == 1
            and paired_rows
            and not any(rows["group"].eq(generators[0]).any() for rows in paired_rows.values())
        ):
            other_rows = paired_rows.get(name, max(paired_rows.values(), key=len))
            other_rows = other_rows.iloc[compute_shuffle_order(other_rows[["image_id"]], seed)].drop_duplicates(
                ["group", "prompt"]
            )
            members = pd.concat(
                [members, other_rows[other_rows.groupby("group")["row"].transform("size") >= MIN_PROMPTS]]
            )
        if members["group"].nunique() >= 2:
            title = f"{name} (unpaired)" if name else "unpaired"
            yield f"{title} images" if title in paired_rows else title, members
