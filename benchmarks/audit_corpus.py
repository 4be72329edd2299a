"""Check the audit's statistical guarantees on the codes and images of a complete workspace, without modifying it.

python benchmarks/audit_corpus.py shuffled WORKSPACE [SEED]
python benchmarks/audit_corpus.py split WORKSPACE GENERATOR [SEED]
python benchmarks/audit_corpus.py altered WORKSPACE GENERATOR
"""

import shutil
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
from audit_simulation import compute_planted_p_values, count_discoveries
from PIL import ImageFilter, ImageOps

from interp import Workspace
from interp.audit.analysis import AuditData
from interp.audit.data_loading import load_audit_inputs
from interp.audit.inputs import AuditOptions, load_vocabulary
from interp.progress import Progress
from interp.runtime.context import Context
from interp.stats.cohorts import partition_into_cohorts, select_cohort_rows, select_prompted_rows
from interp.stats.deviations import compute_effects, compute_exported_deviations
from interp.stats.multiple_testing import ALPHA_FRACTIONS, compute_single_discovery_threshold
from interp.workspace.store import Store
from sae.images import read_image

AUDIT_COUNT = 100
ALTERATIONS = {
    "blur": lambda image: image.filter(ImageFilter.GaussianBlur(min(image.size) / 90)),
    "sepia": lambda image: ImageOps.colorize(image.convert("L"), "#20120a", "#fff0d2", "#a0784b"),
}


def load_audit_data(workspace: str) -> AuditData:
    context = Context(Store(workspace), {}, None, Progress())
    audit_data = load_audit_inputs(
        context, context.store.read_manifest(), AuditOptions(), load_vocabulary(context, False)
    ).data
    return replace(audit_data, baselines={})


def measure_shuffled_groups(workspace: str, seed: str = "0") -> None:
    """Count false discoveries after permuting the generators' images within each prompt."""
    audit_data, rng = load_audit_data(workspace), np.random.default_rng(int(seed))
    prompt_indices = audit_data.records.groupby(["prompt_set", "prompt_id"], dropna=False).ngroup().to_numpy()
    inverse_order, concepts = (
        np.argsort(prompt_indices, kind="stable").argsort(),
        audit_data.vocabulary["concept"].to_numpy(),
    )
    discovery_counts, effect_tables, planted_p_values, false_export_count = [], [], [], 0
    rows = select_cohort_rows(select_prompted_rows(audit_data.records)).rename_axis("row").reset_index()
    for audit_index in range(AUDIT_COUNT):
        codes = audit_data.codes[np.argsort(prompt_indices + rng.random(len(prompt_indices)))[inverse_order]]
        discovery_counts.append(count_discoveries(replace(audit_data, codes=codes), audit_index))
        false_export_count += compute_exported_deviations(rows, codes)["q"].min() < 0.05
        if audit_index < 10:
            cohorts = partition_into_cohorts(audit_data.records, codes[:, concepts], audit_index).cohorts
            effect_tables += [compute_effects(cohort).dropna(subset="ci_low") for cohort in cohorts]
            strengths = [codes[:, [concept]].data for concept in concepts]
            planted_p_values.append(
                [
                    compute_planted_p_values(cohorts[0], [scale * activations for activations in strengths], rng)
                    for scale in (1, 2, 3)
                ]
            )
    has_discovery, intervals = pd.DataFrame(discovery_counts) > 0, pd.concat(effect_tables)
    print(f"True labels: {count_discoveries(audit_data)}")
    print(f"{has_discovery.any(axis=1).sum()} false audits of {AUDIT_COUNT}; by table {has_discovery.sum().to_dict()}")
    print(f"{false_export_count} of {AUDIT_COUNT} exported tables of deviations hold a discovery")
    print(
        "Intervals that hold 0:", (intervals.ci_low * intervals.ci_high <= 0).groupby(intervals.cohort).mean().to_dict()
    )
    p_threshold = compute_single_discovery_threshold(
        ALPHA_FRACTIONS["deviations",] / len(cohorts), len(cohorts[0].names) * len(concepts)
    )
    print(
        "Planted in half the prompts at 1, 2 and 3 times its strength:",
        (np.array(planted_p_values) < p_threshold).mean(axis=(0, 2)),
    )


def measure_split_generator(workspace: str, generator: str, seed: str = "0") -> None:
    """Count false discoveries between two random halves of `generator`, treated as releases, paired and unpaired."""
    audit_data, rng = load_audit_data(workspace), np.random.default_rng(int(seed))
    generator_records = audit_data.records[audit_data.records["group"].eq(generator)]
    for paired in (True, False):
        false_count = 0
        for audit_index in range(AUDIT_COUNT):
            releases = generator_records.sample(frac=1, random_state=rng)
            is_second = (releases.groupby("prompt_id").cumcount() if paired else np.arange(len(releases))) % 2 == 1
            releases = releases.assign(
                group=np.where(is_second, "b", "a"), release_date=np.where(is_second, "2024", "2023")
            )
            releases.loc[:, ["prompt", "prompt_id"]] = releases[["prompt", "prompt_id"]] if paired else None
            split_data = replace(
                audit_data, records=releases.reset_index(drop=True), codes=audit_data.codes[releases.index.to_numpy()]
            )
            false_count += any(count_discoveries(split_data, audit_index).values())
        print(
            f"{generator}, {len(generator_records)} images, {'paired' if paired else 'unpaired'}: "
            f"{false_count} false of {AUDIT_COUNT}"
        )


def measure_altered_images(workspace: str, generator: str) -> None:
    """Add blurred and sepia copies of the images of `generator` to a copy of `workspace`, and compare them."""
    records = load_audit_data(workspace).records.query("group == @generator").reset_index(drop=True)
    with tempfile.TemporaryDirectory() as temporary_directory:
        workspace_copy = Workspace(shutil.copytree(workspace, Path(temporary_directory) / "workspace"))
        for name, transform in ALTERATIONS.items():
            (directory := Path(temporary_directory) / name).mkdir()
            for row in records.itertuples():
                transform(read_image(Store(workspace).get_source_path(row.source) / row.path)).save(
                    directory / f"{row.Index}.png"
                )
            catalog = records[["kind", "prompt_set", "prompt_id"]].assign(
                path=records.index.astype(str) + ".png", group=name
            )
            catalog.to_csv(directory / "catalog.csv", index=False)
            workspace_copy.add(directory)
            comparison = workspace_copy.compare(generator, name)
            print(f"{name}: {comparison.concepts['discovery'].sum()} discoveries")
            for title, rows in (("gained", comparison.gained), ("shed", comparison.shed)):
                top_rows = rows[rows["discovery"]][:6]
                print(
                    f"  {title}:",
                    "; ".join(f"{row.concept} {row.label} {row.effect:+.2f}" for row in top_rows.itertuples()),
                )


if __name__ == "__main__":
    {"shuffled": measure_shuffled_groups, "split": measure_split_generator, "altered": measure_altered_images}[
        sys.argv[1]
    ](*sys.argv[2:])
