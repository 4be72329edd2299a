"""A workspace of ready-made embeddings on which every analysis of an audit has numbers."""

import numpy as np
import pandas as pd
from scipy import sparse

from interp import Workspace
from interp.stats.reference_similarity import compute_reference_table

MARKUP = '=<u>**x**</u>&"'
GENERATOR_COUNT, PROMPT_COUNT = 10, 20


def compute_references(profiles):
    """`reference_table` for the rows of a profiles table."""
    groups = profiles.groupby(["kind", "group", "cohort"], dropna=False)
    means = sparse.csr_array((profiles["mean"], (groups.ngroup(), profiles["concept"])))
    return compute_reference_table(groups["n_images"].first().reset_index(), means)


def build_embedding_workspace(directory, generator_count=GENERATOR_COUNT, prompt_count=PROMPT_COUNT):
    """The cohort `wide` has families of two releases, and `narrow` two of the same generators on other prompts."""
    rng, rows, vectors = np.random.default_rng(0), [], []
    style_vectors = 1.5 * rng.normal(size=(generator_count, 16))
    for cohort, member_count in (("wide", generator_count), ("narrow", min(2, generator_count))):
        subjects = rng.normal(size=(prompt_count, 16))
        for generator_index in range(member_count):
            vectors.append(subjects + style_vectors[generator_index] + 0.3 * rng.normal(size=subjects.shape))
            metadata = {
                "kind": "generated",
                "group": f"{MARKUP}{generator_index}",
                "family": f"{MARKUP}{generator_index // 2}",
            }
            metadata |= {
                "release_date": f"{2022 + 2 * (generator_index % 2)}-{generator_index // 2 + 1:02}",
                "prompt_set": cohort,
            }
            rows += [
                metadata | {"prompt_id": prompt_id, "prompt": f"{MARKUP} {cohort} {prompt_id}"}
                for prompt_id in range(prompt_count)
            ]
    for kind, group in [("photo", "snaps"), ("artwork", "Ann"), ("artwork", "Bo")]:
        vectors.append(rng.normal(size=16) + rng.normal(size=(30, 16)))
        rows += [{"kind": kind, "group": group}] * 30
    np.save(directory / "vectors.npy", np.concatenate(vectors).astype(np.float32))
    pd.DataFrame(rows, dtype=object).to_csv(directory / "vectors.csv", index_label="path")
    workspace = Workspace(directory / "w", train={"steps": 60, "concepts": 24, "k": 6})
    workspace.add(directory / "vectors.npy", space="random", catalog=directory / "vectors.csv")
    workspace.train()
    return workspace
