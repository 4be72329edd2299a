"""An audit's results as sentences. Only a discovery is stated as a fact."""

from collections.abc import Iterator, Mapping
from typing import Any

import pandas as pd

from interp.audit.formatting import format_concept_label, format_evidence, format_range
from interp.generation.prompt_checks import find_style_terms
from interp.stats.power import describe_detectable_shift
from interp.stats.reporting import Sentence
from interp.stats.resampling import MIN_FAMILIES
from interp.text import format_count, format_list

Tables = Mapping[str, pd.DataFrame]
Lines = Iterator[tuple[Any, str]]
"""Levels and texts."""
_MAX_LISTED_NAMES = 3
_UNADJUSTED_INTERVAL_NOTE = "once the audit's other tests are counted, although the unadjusted interval excludes 0"


def describe_findings(tables: Tables, references: Mapping[str, str]) -> Iterator[Sentence]:
    """Yield the findings of each cohort in `tables`. `references` has the display name of each reference."""
    labels = tables["vocabulary"][["concept", "label", "weak"]]
    for cohort in tables["cohorts"].itertuples():
        cohort_tables = {
            name: table[table["cohort"].eq(cohort.cohort)] for name, table in tables.items() if "cohort" in table
        }
        sections = {
            "scope": _describe_scope(cohort, cohort_tables),
            "deviations": _describe_deviations(cohort, cohort_tables["deviations"].query("discovery").merge(labels)),
            "categories": _describe_categories(cohort_tables["categories"]),
            "stability": _describe_stability(cohort_tables),
            "references": _describe_references(cohort_tables, references),
            "drift": _describe_drift(cohort_tables["drift"], references),
            "convergence": _describe_convergence(cohort_tables["convergence"]),
            "releases": _describe_releases(
                cohort_tables["releases"], cohort_tables["shifts"].query("discovery").merge(labels)
            ),
        }
        for section, lines in sections.items():
            yield from (Sentence(section, cohort.cohort, level, text) for level, text in lines)


def _describe_scope(cohort: Any, tables: Tables) -> Lines:
    size_text = f"{format_count(cohort.n_generators, 'generator')} and {format_count(cohort.n_images, 'image')}"
    if not cohort.paired:
        yield "finding", f"An unpaired analysis of {size_text}."
        yield (
            "note",
            "Without prompts to match, a difference may lie in what was asked and not in the generator. Each image is "
            "taken as independent, which several seeds of one prompt are not. A `prompt_id` or `prompt` in the "
            "catalog, a `.txt` beside each image, or adding with `--match-names` gives the stronger, paired analysis.",
        )
        return
    text = f"{size_text}, paired on {format_count(cohort.n_prompts, 'prompt')}."
    if len(incomplete_generators := tables["generators"].query("coverage < 1")):
        coverage_text = format_list(f"{row.group} has {row.n_prompts:,}" for row in incomplete_generators.itertuples())
        text += f" Each prompt is compared among the generators that have it: {coverage_text}."
    yield "finding", text
    prompts = tables["images"].dropna(subset="prompt").drop_duplicates("prompt_key")["prompt"]
    if style_flags := [flags for flags in map(find_style_terms, prompts) if flags]:
        words = (
            pd.Series([flag.words for flags in style_flags for flag in flags]).value_counts().index[:_MAX_LISTED_NAMES]
        )
        yield (
            "note",
            f"Of its {format_count(cohort.n_prompts, 'prompt')}, {len(style_flags):,} ask for a style, with words "
            f"such as {format_list(f'“{word}”' for word in words)}. So the differences include how each generator "
            "follows such words, and are not purely defaults. `louvre prompts check` lists them in a bank.",
        )


def _describe_deviations(cohort: Any, discoveries: pd.DataFrame) -> Lines:
    if not cohort.n_tests:
        yield "missing", "No concept is active often enough to be tested."
    elif discoveries.empty:
        yield "finding", f"No concept is shown to set a generator apart, in {format_count(cohort.n_tests, 'test')}."
    else:
        yield (
            "finding",
            f"For {discoveries['group'].nunique()} of the {cohort.n_generators} generators, at least one concept "
            f"differs from the rest of this cohort. Discoveries: {len(discoveries):,} of "
            f"{format_count(cohort.n_tests, 'test')}.",
        )
    for name in discoveries["group"].value_counts().index[: 2 * _MAX_LISTED_NAMES]:
        matching_rows = discoveries[discoveries["group"].eq(name)].sort_values("rank")
        clauses = [
            f"{word} {format_list(map(format_concept_label, rows[:_MAX_LISTED_NAMES].itertuples()))}"
            for word, rows in (
                ("more", matching_rows[matching_rows["effect"] > 0]),
                ("less", matching_rows[matching_rows["effect"] < 0]),
            )
            if len(rows)
        ]
        yield (
            "finding",
            f"{name} differs in {format_count(len(matching_rows), 'concept')}, led by {'; and '.join(clauses)}.",
        )
    yield (
        "note",
        describe_detectable_shift(
            cohort.detectable_shift, cohort.detectable_share, "prompt" if cohort.paired else "image"
        ),
    )


def _describe_categories(table: pd.DataFrame) -> Lines:
    discoveries = table[table["discovery"]].sort_values("q", kind="stable")
    claims = [
        f"{row.group} has {'more' if row.effect > 0 else 'less'} “{row.category_name}”"
        for row in discoveries.itertuples()
    ]
    if claims:
        yield (
            "finding",
            f"{len(discoveries):,} of {format_count(table['p'].count(), 'test')} are discoveries: "
            f"{format_list(claims)}.",
        )
    elif len(table):
        yield "finding", "No category is shown to set a generator apart."


def _describe_stability(tables: Tables) -> Lines:
    mean_agreement = tables["stability"][["split_half", "baseline", "centred"]].mean()
    if mean_agreement.notna().all():
        yield (
            "finding",
            f"A generator's two halves agree at a cosine of {mean_agreement.split_half:.3f} on average, and two "
            f"different generators at {mean_agreement.baseline:.3f} on the same halves; only the gap speaks for a "
            "look of its own. With what all generators share taken out, the halves agree at "
            f"{mean_agreement.centred:.2f}.",
        )
    for row in tables["classifier"].query("inputs == 'vocabulary'").itertuples():
        text = (
            f"A classifier names the generator of {row.accuracy:.0%} of held-out images, {row.multiple:.1f} times "
            "chance "
            f"({format_evidence(row, '.1f')})"
            f"{'' if row.discovery else ', which is not shown to be better than guessing'}."
        )
        baseline_rows = tables["classifier"].query("inputs != 'vocabulary'")
        if len(baseline_rows):
            baselines = format_list(
                f"{baseline_row.inputs} {baseline_row.multiple:.1f}" for baseline_row in baseline_rows.itertuples()
            )
            text += f" Baselines, also as multiples of chance: {baselines}."
        yield "finding", text


def _describe_references(tables: Tables, names: Mapping[str, str]) -> Lines:
    table = tables["references"]
    if len(margins := table.dropna(subset="margin")):
        photo_count, artwork_count = (margins["margin_low"] > 0).sum(), (margins["margin_high"] < 0).sum()
        verdict = (
            f"Of {format_count(len(margins), 'generator')}, nearer to {names['photo']}: {photo_count}; nearer to "
            f"{names['artwork']}: {artwork_count}; open: {len(margins) - photo_count - artwork_count}, going by "
            "unadjusted 95% intervals."
            if margins["margin_low"].notna().any()
            else "There are too few prompts or images to say which reference is nearer."
        )
        range_note = ", from the lowest generator to the highest" if len(margins) > 1 else ""
        text = (
            f"{verdict} The margin, the similarity to {names['photo']} minus that to {names['artwork']}, is "
            f"{format_range(margins['margin'], '+.3f')}{range_note}."
        )
        if margins["margin_matched"].notna().any():
            text += (
                f" The mean margin is {margins['margin'].mean():+.3f}, and {margins['margin_matched'].mean():+.3f} "
                "against reference images of similar subjects."
            )
        yield "finding", text
    else:
        for reference_kind, name in names.items():
            if len(similarities := table[reference_kind].dropna()):
                yield "finding", f"The cosine similarity to {name} is {format_range(similarities, '.3f')}."
    if len(nearest_rows := tables["nearest"].query("rank == 1")):
        artists = format_list(
            (
                f"{artist} ({generator_count})"
                for artist, generator_count in nearest_rows["artist"].value_counts().items()
            ),
            4,
        )
        text = f"The nearest artists, with the number of generators: {artists}. Nearest need not be near."
        if len(unstable_names := nearest_rows["group"][nearest_rows["first"] < 0.5]):
            text += f" For {format_list(unstable_names)}, another artist is nearer in most resamples of the prompts."
        yield "finding", text


def _classify_evidence(row: Any) -> str:
    """Return "shown" for a discovery, "suggested" if only the unadjusted interval excludes 0, or else "open"."""
    return "shown" if row.discovery else "suggested" if row.ci_low > 0 or row.ci_high < 0 else "open"


def _describe_drift(table: pd.DataFrame, names: Mapping[str, str]) -> Lines:
    subjects = {reference_kind: f"the similarity to {name}" for reference_kind, name in names.items()} | {
        "margin": "the margin"
    }
    for row in table.itertuples():
        scope_text = f"{'Across' if row.scope == 'all' else 'Within'} {row.n_families} families"
        direction = f"{'rises' if row.slope > 0 else 'falls'} with the release date"
        claim = {
            "shown": f"{subjects[row.measure]} {direction}",
            "suggested": f"no drift is shown in {subjects[row.measure]} {_UNADJUSTED_INTERVAL_NOTE}",
            "open": f"no drift is shown in {subjects[row.measure]}",
        }[_classify_evidence(row)]
        yield (
            "finding",
            f"{scope_text}, {claim}: {row.slope:+.4f} a year ({format_evidence(row, '+.4f')}; r = {row.r:.2f}).",
        )
    if len(table):
        yield (
            "note",
            "A trend holds for these prompts and for families like these. Only the margin tests whether the two "
            "similarities drift differently.",
        )


def _describe_convergence(table: pd.DataFrame) -> Lines:
    for row in table.itertuples():
        statistics_text = (
            f"{row.n_closer} of {format_count(row.n_pairs, 'pair')} got closer. The mean cosine distance went from "
            f"{row.early:.3f} to {row.late:.3f}, over a noise floor of {row.early_floor:.3f} and {row.late_floor:.3f}"
        )
        if pd.isna(row.ci_low):
            yield "finding", f"Among {row.n_families} families, {statistics_text}."
            yield (
                "missing",
                f"Convergence is not tested: that needs {MIN_FAMILIES} families, in pairs that do not all hang on one.",
            )
            continue
        direction = "converge" if row.change < 0 else "diverge"
        claim = {
            "shown": f"The {row.n_families} families {direction}",
            "suggested": f"The {row.n_families} families are not shown to {direction} {_UNADJUSTED_INTERVAL_NOTE}",
            "open": f"The {row.n_families} families are not shown to converge or diverge",
        }[_classify_evidence(row)]
        yield (
            "finding",
            f"{claim}: {statistics_text}, a change of {row.change:+.3f} above the floor "
            f"({format_evidence(row, '+.3f')}).",
        )


def _describe_releases(table: pd.DataFrame, discoveries: pd.DataFrame) -> Lines:
    if table.empty:
        return
    differing_pairs = table[table["discovery"]]
    yield (
        "finding",
        f"Successive releases are shown to differ in {len(differing_pairs)} of {format_count(len(table), 'pair')}."
        + (" Their order by distance is uncertain where the intervals overlap." if len(differing_pairs) > 1 else ""),
    )
    for row in differing_pairs.dropna(subset="excess")[:_MAX_LISTED_NAMES].itertuples():
        matching_rows = discoveries[discoveries["a"].eq(row.a) & discoveries["b"].eq(row.b)].sort_values("rank")
        clauses = [
            f"{word} {format_list(map(format_concept_label, rows.itertuples()), _MAX_LISTED_NAMES + 1)}"
            for word, rows in (
                ("shed", matching_rows[matching_rows["effect"] < 0]),
                ("gained", matching_rows[matching_rows["effect"] > 0]),
            )
            if len(rows)
        ]
        yield (
            "finding",
            f"From {row.a} to {row.b} the cosine distance is {row.distance:.3f}, which is {row.excess:.3f} above the "
            f"noise floor ({format_evidence(row, '.3f')}). "
            + (f"It {'; and '.join(clauses)}." if clauses else "No single concept is shown to have moved."),
        )
