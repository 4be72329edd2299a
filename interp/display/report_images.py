"""The selection of an audit's images. Each follows a stated rule that ignores the image's appearance."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from interp.audit.report.view import CohortView
from interp.workspace.atomic_files import hash_values

GRID_PROMPT_COUNT = 3
MAX_CARDS_PER_GENERATOR = 4
MAX_SHIFT_PAIRS = 2
PAIRS_CAPTION = "Each pair shares a prompt, picked because the change is strongest there, and so not typical."
_MAX_GRID_COLUMNS = 10


class PromptGrid(NamedTuple):
    caption: str
    prompts: list[str]
    """Empty where the images are unpaired."""
    blocks: list[pd.DataFrame]
    """Image ids, with a row for each prompt and a column for each of a few generators. Null for a missing image."""


class GeneratorDeviations(NamedTuple):
    group: str
    discovery_count: int
    rows: list[Any]
    """Rows of `deviations`, with an image id (`example_image_id`) and that image's generator (`example_generator`)."""


def build_prompt_grid(view: CohortView) -> PromptGrid:
    """Return sample images of each generator in `view`, on the same prompts if the cohort is paired."""
    images = view["images"].sort_values("image_id")
    if view.paired:
        first_images = images.dropna(subset="prompt_key").drop_duplicates(["prompt_key", "group"])
        coverage = first_images["prompt_key"].value_counts()
        keys = sorted(coverage.index, key=lambda key: (-coverage[key], hash_values(key)))[:GRID_PROMPT_COUNT]
        table = first_images.pivot(index="prompt_key", columns="group", values="image_id").reindex(keys)
        prompt_texts = first_images.groupby("prompt_key")["prompt"].first()
        prompts = [
            prompt_texts[key] if pd.notna(prompt_texts[key]) else f"Prompt {key}, whose text is not known"
            for key in keys
        ]
        caption = (
            "Each row is one prompt. Prompts and seeds were picked blindly, from the prompts that most generators have."
        )
    else:
        first_images = images.assign(row=images.groupby("group").cumcount()).query("row < @GRID_PROMPT_COUNT")
        table, prompts = first_images.pivot(index="row", columns="group", values="image_id"), []
        caption = "Images picked blindly. They are unpaired: those in a row need not share a prompt."
    table = table.reindex(columns=view.names)
    blocks = np.array_split(np.arange(len(view.names)), -(-len(view.names) // _MAX_GRID_COLUMNS))
    return PromptGrid(caption, prompts, [table.iloc[:, block] for block in blocks])


def select_top_deviations(view: CohortView) -> list[GeneratorDeviations]:
    """Return each generator's top discoveries, or else its largest differences.

    Generators with more discoveries come first. An image cannot show an absence, so a negative effect is illustrated by
    the generator with the largest effect for that concept.
    """
    table = view["deviations"]
    strongest_generators = (
        table.dropna(subset="image_id").sort_values("effect").groupby("concept")[["group", "image_id"]].last()
    )
    ranked_rows = table.dropna(subset="rank").sort_values("rank")
    ranked_rows = ranked_rows[ranked_rows["discovery"] | ~ranked_rows.groupby("group")["discovery"].transform("any")]
    top_rows = ranked_rows.groupby("group").head(MAX_CARDS_PER_GENERATOR)
    positive_mask = top_rows["effect"] > 0
    top_rows = top_rows.assign(
        example_image_id=top_rows["image_id"].where(
            positive_mask, top_rows["concept"].map(strongest_generators["image_id"])
        ),
        example_generator=top_rows["group"].where(
            positive_mask, top_rows["concept"].map(strongest_generators["group"])
        ),
    )
    discovery_counts = view["generators"].set_index("group")["n_discoveries"]
    generators = [
        GeneratorDeviations(name, discovery_counts[name], list(rows.itertuples()))
        for name, rows in top_rows.groupby("group")
    ]
    return sorted(generators, key=lambda generator: -generator.discovery_count)


def select_shift_pairs(view: CohortView, earlier_release: str, later_release: str) -> list[Any]:
    """Return rows of `shifts` between two releases, each with its strongest same-prompt pair of images.

    No prompt is used twice.
    """
    rows: list[Any] = []
    examples = view["examples"]
    examples = examples[examples["a"].eq(earlier_release) & examples["b"].eq(later_release)]
    top_shifts = view.get_top_shifts(earlier_release, later_release, MAX_SHIFT_PAIRS).sort_values("effect")
    for row in top_shifts.merge(examples[["concept", "prompt_key", "prompt", "image_a", "image_b"]]).itertuples():
        if all(
            row.concept != selected_row.concept and row.prompt_key != selected_row.prompt_key for selected_row in rows
        ):
            rows.append(row)
    return rows
