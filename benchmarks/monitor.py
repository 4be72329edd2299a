"""The monitor's false positive rate, on the real codes of generators that share prompts.

    python benchmarks/monitor.py WORKSPACE

Each null run assigns every prompt's images to its checkpoints at random, so that none differs from another.
"""

import argparse

import numpy as np
import pandas as pd

from interp import Workspace
from interp.audit.data_loading import load_references
from interp.audit.inputs import AuditOptions, load_vocabulary
from interp.monitoring.metrics import ReferenceProfiles, compare_samples
from interp.monitoring.sample_storage import EncodedSamples
from interp.stats.multiple_testing import apply_fdr_control


def main(workspace: Workspace, run_count: int, checkpoint_count: int) -> None:
    context, reader, rng = workspace._create_context(), workspace.read(), np.random.default_rng(0)
    concepts = load_vocabulary(context, False).table.concept.to_numpy()
    references = ReferenceProfiles(load_references(context, AuditOptions(), concepts))
    images = reader.images.query("kind == 'generated' and status == 'ok'").dropna(subset="prompt_id")
    images = images[images.groupby("prompt_id").group.transform("size") >= checkpoint_count].reset_index(drop=True)
    codes, prompt_rows = reader.read_codes(images.image_id.tolist())[:, concepts], images.groupby("prompt_id").indices
    rows = pd.DataFrame({"prompt_id": list(prompt_rows), "seed": "0", "failure": None, "clip_score": np.nan})
    false_positives, raw_positives, coverage = [], [], []
    for _ in range(run_count):
        assignments = np.array([rng.permutation(subset)[:checkpoint_count] for subset in prompt_rows.values()])
        baseline, *checkpoints = (EncodedSamples(rows, codes[subset]) for subset in assignments.T)
        changes, tables = zip(*(compare_samples(baseline, samples, references) for samples in checkpoints), strict=True)
        table = pd.concat([subset.assign(cohort=str(index)) for index, subset in enumerate(tables)], ignore_index=True)
        apply_fdr_control({"deviations": table})
        false_positives.append(table.discovery.any())
        raw_positives.append((table.p < 0.05).any())
        coverage += [change["margin_change_low"] <= 0 <= change["margin_change_high"] for change in changes]
    print(f"{run_count} runs of {checkpoint_count} checkpoints, {len(rows)} prompts, {len(concepts)} concepts")
    print(
        f"Runs that report a moved concept: {np.mean(false_positives):.1%}; "
        f"at an unadjusted p < 0.05: {np.mean(raw_positives):.1%}"
    )
    print(f"Intervals of the margin's change that hold 0: {np.mean(coverage):.1%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("workspace")
    parser.add_argument("--runs", type=int, default=200)
    parser.add_argument("--checkpoints", type=int, default=5)
    arguments = parser.parse_args()
    main(Workspace(arguments.workspace), arguments.runs, arguments.checkpoints)
