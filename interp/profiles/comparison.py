"""Comparing any two groups, and one group's profile with intervals. Both groups get the same type of profile."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from interp.profiles.computation import COMPARISON_POLICY, ProfilePolicy, build_cohort, compute_profile, sample_images
from interp.profiles.selectors import GroupSelection
from interp.settings import ProfileSettings
from interp.stats.cells import Cohort
from interp.stats.cohorts import select_prompted_rows
from interp.stats.distances import Distance, compute_distance_p_value, estimate_distance
from interp.stats.multiple_testing import apply_fdr_control, combine_pair_p_values, compute_single_discovery_threshold
from interp.stats.permutation import MIN_PROMPTS
from interp.stats.power import describe_detectable_shift, estimate_detectable_shift
from interp.stats.profile_differences import DISTINCT_RATIO, rank_effects
from interp.stats.resampling import normalize_vectors
from interp.stats.shifts import compute_shifts, select_example_pairs
from interp.text import format_count, format_list
from sae.errors import UserError
from steering.profiles import compute_style_weights, compute_survival

CodeLoader = Callable[[Sequence[str]], sparse.csr_array]
"""Maps image ids to their codes, in the same order."""
_DEFAULT_SETTINGS = ProfileSettings()


@dataclass(frozen=True)
class GroupProfile:
    """One group's profile, and the notes on how it was computed."""

    name: str
    concepts: pd.DataFrame
    """concept, label, weak, mean, ci_low, ci_high, presence, style_weight, survival; by mean."""
    notes: list[str]


@dataclass(frozen=True)
class Comparison:
    """The differences between the groups `a` and `b`, overall and per concept."""

    a: str
    b: str
    paired: bool
    cohort: str | None
    profile: str
    summary: dict[str, Any]
    """similarity, distance, floor, excess, ci_low, ci_high, p, q, discovery, n_a and n_b; None where not valid."""
    concepts: pd.DataFrame
    """`a` and `b` are the values on the chosen profile, and `effect` is b − a. `rank` is null without support."""
    examples: pd.DataFrame
    notes: list[str]

    @property
    def headline(self) -> str:
        summary = self.summary
        if summary["distance"] is None:
            return f"One of the {self.profile} profiles is empty, so they have no distance."
        text = f"The cosine distance of their {self.profile} profiles is {summary['distance']:.3f}"
        if summary["floor"] is None or summary["q"] is None:
            return f"{text}."
        verdict = "They differ" if summary["discovery"] else "They are not shown to differ overall"
        return f"{text}, over a noise floor of {summary['floor']:.3f}. {verdict} (q = {summary['q']:.2g})."

    @property
    def tested(self) -> bool:
        return bool(self.concepts["p"].notna().any())

    @property
    def caveats(self) -> list[str]:
        """The notes to display below the lists of concepts."""
        chance_notes = ["Only a row marked as a discovery is shown to be more than chance."] if self.tested else []
        return [f"An effect is {self.b} minus {self.a}.", *chance_notes, *self.notes]

    @property
    def shed(self) -> pd.DataFrame:
        """The concepts that are weaker in b, discoveries first."""
        return self.concepts[self.concepts["rank"].notna() & (self.concepts["effect"] < 0)]

    @property
    def gained(self) -> pd.DataFrame:
        """The concepts that are stronger in b, discoveries first."""
        return self.concepts[self.concepts["rank"].notna() & (self.concepts["effect"] > 0)]

    @property
    def shared(self) -> pd.DataFrame:
        """The concepts that both groups have, by the smaller of the two values."""
        rows = self.concepts[self.concepts["shared"]]
        return rows.iloc[np.argsort(-np.minimum(rows["a"], rows["b"]).to_numpy(), kind="stable")]


class _UnitSample(NamedTuple):
    rows: pd.DataFrame
    """image_id, and in `prompt` the unit that the image belongs to."""
    unit: str
    """The independent unit: `prompt`, `image` or `group`."""


def compute_group_profile(
    selection: GroupSelection,
    load_codes: CodeLoader,
    vocabulary: pd.DataFrame,
    cohort: str | None = None,
    settings: ProfileSettings = _DEFAULT_SETTINGS,
    policy: ProfilePolicy = COMPARISON_POLICY,
) -> GroupProfile:
    """Return the profile of `selection` over `vocabulary`. `cohort` restricts a generator to one prompt set."""
    notes: list[str] = []
    table = _build_profile_table(
        selection, _assign_units(selection, cohort, policy, notes), load_codes, vocabulary, settings, policy, notes
    )
    table = vocabulary[["concept", "label", "weak"]].join(table[table["mean"] > 0], how="inner")
    table = table.drop(columns=["n_active", "n_units", "n_images"])
    return GroupProfile(selection.name, table.sort_values("mean", ascending=False, ignore_index=True), notes)


def compare_selections(
    selection_a: GroupSelection,
    selection_b: GroupSelection,
    load_codes: CodeLoader,
    vocabulary: pd.DataFrame,
    profile: str = "aesthetic",
    cohort: str | None = None,
    settings: ProfileSettings = _DEFAULT_SETTINGS,
    seed: int = 0,
) -> Comparison:
    """Compare `selection_a` with `selection_b` over `vocabulary`, paired by prompt if they share any.

    `profile` is "aesthetic" or "style". `cohort` names the prompt set; by default, the one with the most shared
    prompts.
    """
    if profile not in ("aesthetic", "style"):
        raise UserError(f"There is no profile {profile!r}. Choose aesthetic (the plain mean) or style (Equation 2).")
    notes: list[str] = []
    selection_a, selection_b = _remove_overlap(selection_a, selection_b, notes)
    pairing = _pair_by_prompt(selection_a, selection_b, cohort, notes)
    paired = pairing is not None
    samples = (
        pairing[1:]
        if pairing
        else [_assign_units(selection, cohort, COMPARISON_POLICY, notes) for selection in (selection_a, selection_b)]
    )
    profile_a, profile_b = (
        _build_profile_table(selection, sample, load_codes, vocabulary, settings, COMPARISON_POLICY, notes)
        for selection, sample in zip((selection_a, selection_b), samples, strict=True)
    )
    table, summary = _describe_differences(profile_a, profile_b, vocabulary, profile)
    examples_pair = None
    if reason := _get_untested_reason(profile, samples):
        notes.append(reason)
    else:
        pair, exchangeable_pair = _build_pair_cohorts(samples, load_codes, vocabulary, paired=paired, seed=seed)
        table, summary = _test_differences(table, summary, pair, exchangeable_pair, seed)
        notes += _describe_power(exchangeable_pair, table["p"].count(), samples, seed)
        examples_pair = pair if paired else None
    if not paired:
        notes.append("The comparison is unpaired, so differences in subject count too.")
    table, summary = _add_q_values(table, summary)
    table = _rank_concepts(table, profile_a, profile_b, profile)
    image_pairs = _select_image_pairs(examples_pair, table, samples)
    summary |= {"n_a": int(profile_a["n_images"].iloc[0]), "n_b": int(profile_b["n_images"].iloc[0])}
    table = table[table[["a", "b"]].max(axis=1) > 0].sort_values("rank", kind="stable", ignore_index=True)
    prompt_set = pairing[0] if pairing else None
    return Comparison(
        selection_a.name, selection_b.name, paired, prompt_set, profile, summary, table, image_pairs, notes
    )


def _describe_differences(
    profile_a: pd.DataFrame, profile_b: pd.DataFrame, vocabulary: pd.DataFrame, profile_type: str
) -> tuple[pd.DataFrame, dict[str, Any]]:
    """Return the table of concepts and the summary of a comparison, with NaN for every test result."""
    column = "mean" if profile_type == "aesthetic" else "style_weight"
    table = vocabulary[["concept", "label", "weak"]].assign(a=profile_a[column], b=profile_b[column])
    for name in ("mean", "presence", "survival"):
        table[[f"{name}_a", f"{name}_b"]] = np.column_stack([profile_a[name], profile_b[name]])
    table = table.assign(effect=table["b"] - table["a"], ci_low=np.nan, ci_high=np.nan, p=np.nan)
    similarity = normalize_vectors(table["a"].to_numpy()) @ normalize_vectors(table["b"].to_numpy())
    summary = dict.fromkeys([*Distance._fields, "p"], np.nan) | {"similarity": similarity, "distance": 1 - similarity}
    return table, summary


def _test_differences(
    table: pd.DataFrame, summary: dict[str, Any], pair: Cohort, exchangeable_pair: Cohort, seed: int
) -> tuple[pd.DataFrame, dict[str, Any]]:
    """Return `table` and `summary` with the intervals of `pair` and the p-values of `exchangeable_pair`."""
    shift_table = compute_shifts(pair).set_index("concept").reindex(table.index)
    test_table = shift_table if exchangeable_pair is pair else compute_shifts(exchangeable_pair).set_index("concept")
    table = table.assign(ci_low=shift_table["ci_low"], ci_high=shift_table["ci_high"], p=test_table["p"])
    return table, summary | estimate_distance(pair)._asdict() | {
        "p": combine_pair_p_values(compute_distance_p_value(exchangeable_pair, seed), table["p"])
    }


def _describe_power(exchangeable_pair: Cohort, test_count: int, samples: Sequence[_UnitSample], seed: int) -> list[str]:
    """Return the notes on the smallest detectable shift among `test_count` tests, and on what q is adjusted for."""
    threshold = compute_single_discovery_threshold(
        0.5, test_count
    )  # the distance test has the other half of the error rate
    return [
        describe_detectable_shift(
            *estimate_detectable_shift(exchangeable_pair, threshold, seed), min(sample.unit for sample in samples)
        ),
        "q is adjusted for this comparison alone. Trying many pairs will turn up false discoveries.",
    ]


def _add_q_values(table: pd.DataFrame, summary: dict[str, Any]) -> tuple[pd.DataFrame, dict[str, Any]]:
    """Return `table` and `summary` with `q` and `discovery`. NaN in `summary` becomes None."""
    claims = {"shifts": table[["p"]], "releases": pd.DataFrame([summary])}
    claims = {name: rows.assign(cohort="", a="", b="") for name, rows in claims.items()}
    apply_fdr_control(claims)
    summary_row = claims["releases"][[*summary, "q", "discovery"]].astype(object).iloc[0]
    summary = {key: None if pd.isna(summary_value) else summary_value for key, summary_value in summary_row.items()}
    return table.join(claims["shifts"][["q", "discovery"]]), summary


def _rank_concepts(
    table: pd.DataFrame, profile_a: pd.DataFrame, profile_b: pd.DataFrame, profile_type: str
) -> pd.DataFrame:
    """Return `table` with `rank` and `shared`. Both require a concept to be active in more than one unit."""
    recurs_in_a, recurs_in_b = (
        profile["n_active"] >= profile["n_units"].clip(upper=2) for profile in (profile_a, profile_b)
    )
    is_supported = recurs_in_b.where(table["effect"] > 0, recurs_in_a)
    rank = rank_effects(table.assign(pair=0), is_supported, ["pair"])
    lower_values, higher_values = np.sort(table[["a", "b"]].to_numpy(), axis=1).T
    is_similar = (lower_values > 0) & (
        (profile_type == "style") | ((higher_values < DISTINCT_RATIO * lower_values) & ~table["discovery"])
    )
    return table.assign(rank=rank, shared=is_similar & recurs_in_a & recurs_in_b)


def _select_image_pairs(pair: Cohort | None, table: pd.DataFrame, samples: Sequence[_UnitSample]) -> pd.DataFrame:
    """Return same-prompt pairs of images for the top-ranked concepts of `table`; no rows if `pair` is None."""
    if pair is None:
        return pd.DataFrame(columns=["concept", "prompt_key", "prompt", "image_a", "image_b"])
    images = pd.concat([sample.rows for sample in samples], ignore_index=True)
    images = images.assign(prompt_key=images["prompt"].str.split(n=1).str[1], prompt=images["text"])
    image_pairs = select_example_pairs(pair, table.assign(concept=table.index), images)
    return image_pairs.assign(concept=table["concept"].to_numpy()[image_pairs["concept"].to_numpy()])


def _remove_overlap(
    selection_a: GroupSelection, selection_b: GroupSelection, notes: list[str]
) -> tuple[GroupSelection, GroupSelection]:
    """Remove the images that both selections share from the larger group, and append their count to `notes`.

    An artist is thus compared with the rest of a movement.
    """
    smaller_selection, larger_selection = sorted(
        (selection_a, selection_b), key=lambda selection: len(selection.records)
    )
    is_overlap = larger_selection.records["image_id"].isin(smaller_selection.records["image_id"].dropna())
    if not is_overlap.any() or selection_a.profiles is not None or selection_b.profiles is not None:
        return selection_a, selection_b
    if is_overlap.all():
        raise UserError(f"{selection_a.name} and {selection_b.name} are the same images. Name two different groups.")
    notes.append(
        f"{format_count(is_overlap.sum(), 'image')} of {smaller_selection.name} left out of {larger_selection.name}, "
        "which has them too."
    )
    remainder = larger_selection._replace(records=larger_selection.records[~is_overlap])
    return (selection_a, remainder) if smaller_selection is selection_a else (remainder, selection_b)


def _select_prompted_rows(selection: GroupSelection) -> pd.DataFrame:
    rows = select_prompted_rows(selection.records.reset_index(drop=True))
    return rows.assign(text=selection.records["prompt"].to_numpy()[rows.index])


def _pair_by_prompt(
    selection_a: GroupSelection, selection_b: GroupSelection, cohort: str | None, notes: list[str]
) -> tuple[str, _UnitSample, _UnitSample] | None:
    """Return the prompt set `cohort`, by default the one that both selections share most of, and their images in it.

    Returns None if they share no prompt.
    """
    rows_a, rows_b = _select_prompted_rows(selection_a), _select_prompted_rows(selection_b)
    if rows_a.empty or rows_b.empty:
        return None
    keys = rows_a[["cohort", "prompt"]].drop_duplicates().merge(rows_b[["cohort", "prompt"]].drop_duplicates())
    prompt_counts = keys["cohort"].value_counts()
    if cohort is not None and cohort not in prompt_counts:
        other_sets_note = (
            f"Try {format_list(prompt_counts.index)}." if len(prompt_counts) else "They share none in any set."
        )
        raise UserError(
            f"{selection_a.name} and {selection_b.name} share no prompts in the set {cohort!r}. {other_sets_note}"
        )
    if prompt_counts.empty:
        notes.append(
            f"{selection_a.name} and {selection_b.name} share no prompts, so what differs may be what they were asked."
        )
        return None
    prompt_set = cohort or prompt_counts.index[0]
    other_sets_note = (
        f" They also share prompts in {format_list(prompt_counts.index.drop(prompt_set))}."
        if len(prompt_counts) > 1
        else ""
    )
    notes.append(
        f"Paired on the {format_count(prompt_counts[prompt_set], 'prompt')} that they share in the set "
        f"{prompt_set}.{other_sets_note}"
    )
    keys = keys[keys["cohort"].eq(prompt_set)]
    rows_a, rows_b = rows_a.merge(keys), rows_b.merge(keys)
    for selection, rows in ((selection_a, rows_a), (selection_b, rows_b)):
        if selection.records["group"].nunique() > 1:
            groups = format_list(sorted(rows["group"].unique()))
            notes.append(f"On these prompts {selection.name} is {groups}, so nothing follows for its other generators.")
    return prompt_set, _UnitSample(rows_a, "prompt"), _UnitSample(rows_b, "prompt")


def _assign_units(
    selection: GroupSelection, cohort: str | None, policy: ProfilePolicy, notes: list[str]
) -> _UnitSample:
    """Assign each image of `selection` to an independent unit, and sample the images as `policy` specifies.

    Works by one artist are correlated, as are seeds of one prompt, so neither are independent evidence.
    """
    records = selection.records.dropna(subset="image_id").drop_duplicates("image_id")
    group_count = records["group"].nunique()
    if len(prompted_rows := _select_prompted_rows(selection)) and cohort is not None:
        if not prompted_rows["cohort"].eq(cohort).any():
            raise UserError(
                f"{selection.name} has no prompts in the set {cohort!r}. Try "
                f"{format_list(prompted_rows['cohort'].unique())}."
            )
        prompted_rows = records = prompted_rows[prompted_rows["cohort"].eq(cohort)]
    if group_count == 1 and len(prompted_rows) >= len(records):
        sample = _UnitSample(prompted_rows.assign(prompt=prompted_rows["cohort"] + prompted_rows["prompt"]), "prompt")
    elif group_count > 1:
        notes.append(
            f"{selection.name} spans {group_count:,} groups. Each weighs the same, and it is they that are resampled."
        )
        sample = _UnitSample(records.assign(prompt=records["group"]), "group")
    else:
        if group_count and records["group"].iloc[0].casefold() != selection.name.casefold():
            notes.append(
                f"All of {selection.name} here is by {records['group'].iloc[0]}, so nothing more general follows."
            )
        sample = _UnitSample(records.assign(prompt=records["image_id"]), "image")
    rows = sample_images(sample.rows, policy)
    if len(rows) < len(sample.rows):
        notes.append(f"A random {len(rows):,} of the {len(sample.rows):,} images of {selection.name} stand for it.")
    return sample._replace(rows=rows)


def _load_vocabulary_codes(load_codes: CodeLoader, rows: pd.DataFrame, vocabulary: pd.DataFrame) -> sparse.csr_array:
    return load_codes(rows["image_id"].tolist())[:, vocabulary["concept"].to_numpy()]


def _build_profile_table(
    selection: GroupSelection,
    sample: _UnitSample,
    load_codes: CodeLoader,
    vocabulary: pd.DataFrame,
    settings: ProfileSettings,
    policy: ProfilePolicy,
    notes: list[str],
) -> pd.DataFrame:
    """Return the profile of `sample`, or that of a bundled `selection`, with a row per row of `vocabulary`."""
    if selection.profiles is not None:
        notes.append(f"{selection.name} came with the bundle as a profile, without images, so it has no intervals.")
        unit_count = image_count = selection.profiles.groupby("group")["n_images"].first().sum()
        table = (
            selection.profiles.groupby("concept")[["mean", "presence"]].sum() / selection.profiles["group"].nunique()
        )
        table = table.reindex(vocabulary["concept"]).set_axis(vocabulary.index).assign(ci_low=np.nan, ci_high=np.nan)
        active_counts = (table["presence"].fillna(0) * image_count).round()
    else:
        vocabulary_codes = _load_vocabulary_codes(load_codes, sample.rows, vocabulary)
        profile = compute_profile([vocabulary_codes], len(vocabulary), policy, sample.rows)
        table = pd.DataFrame(profile._asdict(), index=vocabulary.index)
        unit_count, image_count = profile.unit_count, len(sample.rows)
        # Where the units are groups, a concept must still recur in images, not in groups.
        active_counts = (
            profile.active_unit_counts if sample.unit == "prompt" else vocabulary_codes.count_nonzero(axis=0)
        )
        if unit_count < MIN_PROMPTS:
            notes.append(
                f"{selection.name} has {format_count(unit_count, sample.unit)}, and intervals need {MIN_PROMPTS}."
            )
    table = table[["mean", "ci_low", "ci_high", "presence"]].fillna({"mean": 0, "presence": 0})
    mean, presence = table["mean"].to_numpy(), table["presence"].to_numpy()
    return table.assign(
        style_weight=compute_style_weights(mean, presence, settings.min_presence, settings.strength),
        survival=compute_survival(presence, unit_count, settings.min_presence) if unit_count > 1 else np.nan,
        n_active=active_counts,
        n_units=unit_count,
        n_images=image_count,
    )


def _get_untested_reason(profile: str, samples: Sequence[_UnitSample]) -> str | None:
    """Return the reason why `samples` cannot be tested, or None if they can."""
    if profile == "style":
        return "Style profiles are not tested: their cut-off makes them jump. `survival` says how firm each concept is."
    if min(sample.rows["prompt"].nunique() for sample in samples) < MIN_PROMPTS:
        return f"There is no test: it needs {MIN_PROMPTS} independent prompts, images or groups on each side."
    if sum(sample.unit == "group" for sample in samples) == 1:
        return "There is no test: one side is a single group and the other many, which vary in different ways."
    return None


def _build_pair_cohorts(
    samples: Sequence[_UnitSample], load_codes: CodeLoader, vocabulary: pd.DataFrame, *, paired: bool, seed: int
) -> tuple[Cohort, Cohort]:
    """Return the two `samples` as a cohort for effects and intervals, and as one whose labels are exchangeable."""
    vocabulary_codes = [_load_vocabulary_codes(load_codes, sample.rows, vocabulary) for sample in samples]
    if paired:
        pair = build_cohort(
            [sample.rows for sample in samples], sparse.vstack(vocabulary_codes, format="csr"), paired=True, seed=seed
        )
        return pair, pair
    cohorts = [
        build_cohort([sample.rows], sample_codes, paired=True)
        for sample, sample_codes in zip(samples, vocabulary_codes, strict=True)
    ]
    units = [
        pd.DataFrame({"image_id": np.arange(cohort.prompt_count).astype(str), "prompt": None}) for cohort in cohorts
    ]
    pair = build_cohort(
        units, sparse.vstack([cohort.cells for cohort in cohorts], format="csr"), paired=False, seed=seed
    )
    if samples[0].unit == "group" or all(cohort.prompt_count == len(cohort.image_row) for cohort in cohorts):
        return pair, pair
    # A mean of seeds has less variance than a single image, so the test takes one image of each prompt.
    single_image_codes = [
        cohort.codes[cohort.image_row[np.unique(cohort.image_prompt, return_index=True)[1]]] for cohort in cohorts
    ]
    return pair, build_cohort(units, sparse.vstack(single_image_codes, format="csr"), paired=False, seed=seed)
