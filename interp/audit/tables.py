"""The schemas of an audit's tables: names, column types and descriptions. Imports no pandas."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from interp.stats.reporting import DISCOVERY_Q

if TYPE_CHECKING:
    import pandas as pd

SECTIONS = {
    "scope": "What was audited",
    "deviations": "Distinguishing concepts",
    "categories": "By category",
    "stability": "Stability",
    "references": "References",
    "drift": "Drift",
    "convergence": "Convergence",
    "releases": "Successive releases",
    "confounds": "Confounds",
}
"""The sections of `findings`, in order, with their headings."""


class ColumnSchema(NamedTuple):
    dtype: str
    meaning: str


class TableSchema(NamedTuple):
    rows: str
    columns: Mapping[str, ColumnSchema]


def _define_columns(dtype: str, descriptions: Mapping[str, str]) -> dict[str, ColumnSchema]:
    return {name: ColumnSchema(dtype, description) for name, description in descriptions.items()}


def _define_strings(**descriptions: str) -> dict[str, ColumnSchema]:
    return _define_columns("str", descriptions)


def _define_floats(**descriptions: str) -> dict[str, ColumnSchema]:
    return _define_columns("float64", descriptions)


def _define_integers(**descriptions: str) -> dict[str, ColumnSchema]:
    return _define_columns("int64", descriptions)


def _define_booleans(**descriptions: str) -> dict[str, ColumnSchema]:
    return _define_columns("bool", descriptions)


def _define_interval(column: str, prefix: str = "ci") -> dict[str, ColumnSchema]:
    return _define_floats(
        **{f"{prefix}_low": f"95% interval of `{column}`, unadjusted", f"{prefix}_high": "Its upper end"}
    )


_COHORT = _define_strings(cohort="The cohort")
_GROUP = _define_strings(cohort="The cohort; null for a generator that is in none", group="The generator")
_CONCEPT = _define_integers(concept="The concept")
_RANK = _define_columns(
    "Int64", {"rank": "1 leads: discoveries first, then by size of effect. Null without enough support"}
)
_TEST = _define_floats(p="The p-value; null where there is no valid test", q="`p` adjusted over the whole audit")
_TEST |= _define_booleans(discovery=f"Whether `q` is under {DISCOVERY_Q}")
_COMPRESSION = _define_booleans(
    compression="Whether formats differ in the cohort, and re-encoding moves the concept half as far"
)
_DEVIATION = (
    _define_floats(
        z="The paper's standardised deviation. It only describes",
        z_family="z with families weighted equally, and the spread floored at the standard error",
        effect="The generator's mean activation minus the other generators' on the same prompts",
    )
    | _define_interval("effect")
    | _TEST
    | _define_integers(n_active="The generator's prompts (images, if unpaired) in which it is active")
)
_MEASURE = _define_strings(
    measure="`photo` or `artwork` (cosine similarity: higher is nearer), or `margin` (photo − artwork)"
)
_PAIR = _COHORT | _define_strings(a="The earlier release", b="The later release")
_SIMILARITIES = _define_floats(
    photo="Cosine similarity to the photographic reference",
    artwork="Cosine similarity to the art-historical reference",
    margin="`photo` − `artwork`: positive is nearer the photographs",
)

TABLES: dict[str, TableSchema] = {
    "findings": TableSchema(
        "A sentence, in reading order",
        _define_strings(
            section=", ".join(f"`{name}`" for name in SECTIONS),
            cohort="Null where it holds for the whole audit",
            level="`finding`, `note` (a caveat), or `missing` (why a number cannot be given)",
            text="Plain text",
        ),
    ),
    "cohorts": TableSchema(
        "A cohort, the largest first",
        _COHORT
        | _define_booleans(paired="False where the images have no prompts to match")
        | _define_integers(n_generators="Generators", n_prompts="Shared prompts; 0 if unpaired", n_images="Images")
        | _define_integers(n_tests="Tests of a generator and a concept", n_discoveries="Discoveries among them")
        | _define_floats(
            detectable_shift="The smallest lone `effect` found 80% of the time; null if none could be",
            detectable_share="The same, as the share of prompts to which the concept is added",
        ),
    ),
    "generators": TableSchema(
        "A generator in a cohort",
        _GROUP
        | _define_strings(family="Its family", release_date="Its release date")
        | _define_floats(year="The date as a decimal year", coverage="Its share of the cohort's prompts")
        | _define_integers(
            n_images="Images", n_prompts="Prompts; 0 if unpaired", n_discoveries="Distinguishing concepts"
        ),
    ),
    "images": TableSchema(
        "An audited image",
        _GROUP
        | _define_strings(
            prompt_key="Equal for matched prompts; null if unpaired", prompt="The text", image_id="Its id"
        ),
    ),
    "vocabulary": TableSchema(
        "A concept that the audit used",
        _CONCEPT
        | _define_strings(label="Its label, or `concept 12`", category="Its category", category_name="In words")
        | _define_booleans(weak="Whether the label scored poorly", compression="Whether re-encoding alone moves it"),
    ),
    "fit": TableSchema(
        "A group of the workspace",
        _define_strings(kind="Its kind", group="Its name")
        | _define_integers(n_images="Images")
        | _define_floats(
            r2="The share of its embeddings' variance that the dictionary reconstructs",
            l0="Active concepts an image",
            vocabulary_share="The share of its activation that lies in the vocabulary",
        ),
    ),
    "profiles": TableSchema(
        "A generator and a concept that is active in it",
        _GROUP
        | _CONCEPT
        | _define_floats(mean="The aesthetic profile: mean activation, seeds averaged within a prompt")
        | _define_interval("mean")
        | _define_floats(presence="The share of its images with the concept"),
    ),
    "deviations": TableSchema(
        "A generator and a concept that occurs in its cohort",
        _GROUP
        | _CONCEPT
        | _DEVIATION
        | _RANK
        | _COMPRESSION
        | _define_strings(image_id="The generator's strongest image of the concept")
        | _define_strings(
            q_covers="What `q` is adjusted over. It tells this table from the `deviations` of `louvre profile`"
        ),
    ),
    "categories": TableSchema(
        "A generator and a category, whose concepts' activations are summed",
        _GROUP | _define_strings(category="The category", category_name="In words") | _DEVIATION,
    ),
    "stability": TableSchema(
        "A generator, averaged over random halvings of the prompts",
        _GROUP
        | _define_floats(
            split_half="Cosine between its own two halves",
            baseline="Cosine between its one half and another generator's other half",
            centred="`split_half` after removing each prompt's average; about 0 if it has no look of its own",
            confirmed="Of its five leading concepts on one half, the share above average on the other",
        ),
    ),
    "classifier": TableSchema(
        "A classifier of single images, with folds split by prompt",
        _COHORT
        | _define_strings(inputs="`vocabulary`, or a baseline: `random concepts`, `embedding`, `file metadata`")
        | _define_floats(accuracy="Share named rightly", chance="That of a guess", multiple="`accuracy` / `chance`")
        | _define_interval("multiple")
        | _TEST
        | _define_integers(n_images="Images classified"),
    ),
    "confusion": TableSchema(
        "A generator and a prediction of the `vocabulary` classifier",
        _GROUP
        | _define_strings(predicted="The prediction")
        | _define_integers(n_images="Images")
        | _define_floats(share="Of the generator's"),
    ),
    "references": TableSchema(
        "A generator, on its own prompts",
        _GROUP
        | _SIMILARITIES
        | _define_interval("photo", "photo")
        | _define_interval("artwork", "artwork")
        | _define_interval("margin", "margin")
        | _define_floats(
            margin_matched="`margin` against the reference images whose subjects are nearest its prompts'"
        ),
    ),
    "nearest": TableSchema(
        "A generator and one of its five nearest artists",
        _GROUP
        | _define_integers(rank="1 is the nearest")
        | _define_strings(artist="The artist")
        | _define_floats(
            similarity="Cosine of the aesthetic profiles", first="Share of prompt resamples in which it is nearest"
        ),
    ),
    "drift_points": TableSchema(
        "A dated generator, levelled to equal prompts and seeds",
        _GROUP
        | _define_strings(family="Its family")
        | _define_floats(year="Its release as a decimal year")
        | _SIMILARITIES,
    ),
    "drift": TableSchema(
        "A least-squares line through `drift_points`",
        _COHORT
        | _MEASURE
        | _define_strings(scope="`all` generators, or `within families`")
        | _define_floats(slope="Change a year")
        | _define_interval("slope")
        | _define_floats(intercept="The line is `intercept + slope × year`; null within families", r="Pearson's r")
        | _define_interval("r", "r")
        | _define_floats(slope_min="The least slope with one family left out", slope_max="The greatest")
        | _TEST
        | _define_integers(n_generators="Generators", n_families="Families"),
    ),
    "drift_years": TableSchema(
        "A release year",
        _COHORT
        | _MEASURE
        | _define_integers(year="The year")
        | _define_floats(mean="The mean of its generators")
        | _define_interval("mean")
        | _define_integers(n_generators="Generators", n_families="Families"),
    ),
    "drift_families": TableSchema(
        "A family with two release dates or more",
        _COHORT
        | _MEASURE
        | _define_strings(family="The family")
        | _define_floats(slope="Change a year")
        | _define_integers(n_generators="Releases"),
    ),
    "convergence_pairs": TableSchema(
        "Two families, on the prompts that their four releases share",
        _COHORT
        | _define_strings(family_a="One family", family_b="The other")
        | _define_strings(early_a="Its earliest contemporaneous release", early_b="The other's")
        | _define_strings(late_a="Its latest release", late_b="The other's")
        | _define_floats(
            early="Cosine distance of the early releases",
            late="That of the late ones",
            early_floor="The part of `early` that sampling noise alone would give",
            late_floor="That of `late`",
            change="(`late` − `late_floor`) − (`early` − `early_floor`): negative is closer",
        )
        | _define_integers(n_prompts="Prompts"),
    ),
    "convergence": TableSchema(
        "A cohort: the means of its `convergence_pairs`",
        _COHORT
        | _define_floats(early="Mean", late="Mean", early_floor="Mean", late_floor="Mean", change="Mean")
        | _define_interval("change")
        | _TEST
        | _define_integers(n_pairs="Pairs", n_closer="Pairs with a negative `change`", n_families="Families"),
    ),
    "releases": TableSchema(
        "Two successive releases of a family, by `excess` within a cohort",
        _PAIR
        | _define_strings(family="The family")
        | _define_floats(distance="Cosine distance", floor="What noise alone would give", excess="`distance` − `floor`")
        | _define_interval("excess")
        | _TEST
        | _define_integers(
            n_prompts="Prompts (images, if unpaired)", n_shed="Discoveries that fell", n_gained="That rose"
        ),
    ),
    "shifts": TableSchema(
        "Two successive releases and a concept",
        _PAIR
        | _CONCEPT
        | _define_floats(
            mean_a="The earlier one's mean", mean_b="The later one's", effect="`mean_b` − `mean_a`: under 0 is shed"
        )
        | _define_interval("effect")
        | _TEST
        | _RANK
        | _COMPRESSION,
    ),
    "examples": TableSchema(
        "A same-prompt pair of images in which a leading shift is strongest",
        _PAIR
        | _CONCEPT
        | _define_strings(
            prompt_key="The prompt", prompt="Its text", image_a="The earlier one's image", image_b="The later's"
        ),
    ),
}
CONFOUND_TABLES = {
    "formats": "A group: its images' size, aspect and format",
    "failed": "A generator and a `reason` for which `n` of its images were left out",
    "reencoding": "A concept, and how far re-encoding alone moves it; empty unless the check ran",
}
TABLE_NAMES = (*TABLES, *CONFOUND_TABLES)


def conform_to_schema(name: str, frames: list[pd.DataFrame]) -> pd.DataFrame:
    """Concatenate `frames`, if any, into a table with exactly the columns and types of `TABLES[name]`."""
    import pandas as pd

    dtypes = {column: schema.dtype for column, schema in TABLES[name].columns.items()}
    nonempty_frames = [frame.reindex(columns=list(dtypes)).astype(dtypes) for frame in frames if len(frame)]
    return (
        pd.concat(nonempty_frames, ignore_index=True)
        if nonempty_frames
        else pd.DataFrame(columns=list(dtypes)).astype(dtypes)
    )


@dataclass(frozen=True)
class Audit:
    """A finished audit. `audit["drift"]` is a table; one that was not computed is empty, and `findings` says why."""

    tables: Mapping[str, pd.DataFrame]
    methods: Mapping[str, Any]
    """`paragraph` (the methods in prose), `inputs` (its hash), `hashes` (images, vocabulary, dictionary, space),
    `seed`, `options`, `vocabulary` (in words), `references` (`photo` and `artwork` in words, or null), `versions`,
    and from version 0.3 `reference_groups` (each with its side, size and whether it is bundled) and `labellers`."""
    stale: bool = False
    """Whether images, labels or edits have changed since."""

    def __getitem__(self, name: str) -> pd.DataFrame:
        return self.tables[name]

    def join_labels(self, table: pd.DataFrame) -> pd.DataFrame:
        """Return `table` with `label` and `weak` after `concept`.

        They are null for a concept outside the vocabulary.
        """
        if "concept" not in table or "label" in table:
            return table
        labels = self["vocabulary"][["concept", "label", "weak"]].astype({"weak": "boolean"})
        labelled_table, insert_index = table.merge(labels, on="concept", how="left"), list(table).index("concept") + 1
        return labelled_table[[*table.columns[:insert_index], "label", "weak", *table.columns[insert_index:]]]
