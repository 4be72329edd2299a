"""Baseline files, which store a checkpoint's codes for version control, and the gate that limits drift from them."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import pandas as pd
from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator
from scipy import sparse

from interp.monitoring.config import PAIRING_COLUMNS, MonitorConfig
from interp.monitoring.sample_storage import EncodedSamples
from interp.stats.permutation import MIN_PROMPTS
from interp.tabular.tables import to_json_rows
from interp.workspace.atomic_files import write_bytes
from interp.workspace.outputs import protect_outputs
from sae.errors import UserError

MAX_BASELINE_MB = 200
DEFAULT_MAX_FAILED = 0.1


class _BaselineSample(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    prompt_id: str
    prompt: str | None
    seed: str
    failure: str | None
    clip_score: float | None
    codes: dict[int, float]


class Baseline(BaseModel):
    """The contents of a baseline file. It contains no images and no paths."""

    model_config = ConfigDict(extra="forbid")

    louvre_baseline: Literal[1]
    checkpoint: str
    dictionary: str
    sampling: dict[str, Any]
    """The sampling settings. Empty for samples read from a directory."""
    clip: str | None
    concepts: list[int] = Field(min_length=1)
    """The vocabulary. It is stored, so that labelling more concepts cannot change the gate's verdict."""
    samples: list[_BaselineSample] = Field(min_length=1)

    @model_validator(mode="after")
    def _validate_samples(self) -> Self:
        concept_ids = set(self.concepts)
        if self.concepts != sorted(concept_ids) or any(
            not concept_ids >= sample.codes.keys() for sample in self.samples
        ):
            raise ValueError("its concepts do not match")
        if len({(sample.prompt_id, sample.seed) for sample in self.samples}) < len(self.samples):
            raise ValueError("a sample is duplicated")
        if any(activation < 0 for sample in self.samples for activation in sample.codes.values()):
            raise ValueError("a code is negative")
        return self

    def to_table(self) -> pd.DataFrame:
        """Return one row per sample, without the codes."""
        rows = pd.DataFrame([sample.model_dump(exclude={"codes"}) for sample in self.samples])
        return rows.astype(dict.fromkeys([*PAIRING_COLUMNS, "prompt", "failure"], "str") | {"clip_score": float})

    def as_samples(self, clip_id: str | None) -> EncodedSamples:
        """Return the samples. Their CLIP scores are NaN unless `clip_id` is the model that computed them."""
        codes = [sample.codes for sample in self.samples]
        activations = np.array(
            [activation for sample_codes in codes for activation in sample_codes.values()], np.float32
        )
        columns = np.searchsorted(self.concepts, [concept for sample_codes in codes for concept in sample_codes])
        matrix = sparse.csr_array(
            (activations, columns, np.cumsum([0, *map(len, codes)])), (len(codes), len(self.concepts))
        )
        return EncodedSamples(
            self.to_table() if clip_id == self.clip else self.to_table().assign(clip_score=np.nan), matrix
        )

    def check_dictionary(self, dictionary_id: str, concept_count: int) -> None:
        """Raise `UserError` unless the baseline was computed with the dictionary `dictionary_id`."""
        if self.dictionary != dictionary_id or not 0 <= self.concepts[0] <= self.concepts[-1] < concept_count:
            raise UserError(
                f"The baseline is of the dictionary {self.dictionary}, not {dictionary_id}. Give --dictionary that one "
                "(`louvre sae import` brings it from a bundle), or save a new baseline."
            )

    def check_sampling_plan(self, config: MonitorConfig) -> None:
        """Raise `UserError`, before any sampling, if `config` requests other prompts or seeds than the baseline's."""
        requested_keys, baseline_keys = (
            set(rows[PAIRING_COLUMNS].astype("str").itertuples(index=False))
            for rows in (config.requests, self.to_table())
        )
        changes = config.describe_changes(self.sampling) if self.sampling else {}
        differences = [changes[key] for key in ("prompts", "seeds") if key in changes]
        if requested_keys != baseline_keys:
            raise UserError(
                f"The baseline was sampled with {'; '.join(differences) or 'other prompts or seeds'}. "
                "Give the same --prompts, --limit, --seeds and --seed, or save a new baseline."
            )
        check_samples_comparable(self.to_table(), config.requests.astype("str"), "the baseline", "this request")


def check_samples_comparable(
    reference_rows: pd.DataFrame, candidate_rows: pd.DataFrame, reference_label: str, candidate_label: str
) -> None:
    """Raise `UserError` if `reference_rows` and `candidate_rows` were sampled with different prompts or seeds.

    Missing files count as failed samples, provided that more than half of the smaller set can be paired.
    """
    paired_rows = reference_rows.merge(candidate_rows, on=PAIRING_COLUMNS)
    paired_prompts = paired_rows[["prompt_id", "prompt_x", "prompt_y"]].dropna()
    if len(changed_prompts := paired_prompts[paired_prompts["prompt_x"].ne(paired_prompts["prompt_y"])]):
        problem = f"another text for the prompt {changed_prompts['prompt_id'].iloc[0]}"
    elif 2 * len(paired_rows) <= min(len(reference_rows), len(candidate_rows)):
        problem = (
            "other seeds"
            if candidate_rows["prompt_id"].isin(reference_rows["prompt_id"]).mean() > 0.5
            else "other prompts"
        )
    else:
        return
    raise UserError(
        f"Compared with {reference_label}, {candidate_label} has {problem}. Sample every checkpoint on the same "
        "prompts and seeds, and give the files the same names."
    )


def read_baseline(path: Path) -> Baseline:
    """Read and validate the baseline file at `path`, of at most `MAX_BASELINE_MB`."""
    if not path.is_file():
        raise UserError(
            f"The baseline {path} does not exist. Make one with `louvre monitor MODEL --save-baseline FILE`."
        )
    try:
        if path.stat().st_size > MAX_BASELINE_MB * 10**6:
            raise UserError(
                f"{path} is larger than {MAX_BASELINE_MB} MB, so it is not a baseline. Give --baseline another file."
            )
        return Baseline.model_validate_json(path.read_bytes().decode("utf-8-sig"))
    except ValidationError, UnicodeDecodeError:
        raise UserError(f"{path} is not a baseline, or is corrupt. Restore it, or save a new one.") from None


def write_baseline(
    path: Path, samples: EncodedSamples, concepts: np.ndarray, *, force: bool = False, **metadata: Any
) -> None:
    """Write `samples` and `metadata` to `path` as JSON, with one line per sample for readable diffs."""
    rows = samples.rows[[*PAIRING_COLUMNS, "prompt", "failure", "clip_score"]]
    rows = rows.assign(failure=rows["failure"].str.replace(r":.*", "", regex=True))  # A cause may contain a path.
    lines, codes = [], samples.codes.sorted_indices()
    for index, row in enumerate(to_json_rows(rows)):
        code_slice = slice(codes.indptr[index], codes.indptr[index if row["failure"] else index + 1])
        activations = map(float, codes.data[code_slice].astype(np.float32).astype(str))  # Shortest round-trip digits.
        sample_codes = dict(zip(concepts[codes.indices[code_slice]].tolist(), activations, strict=True))
        lines.append(json.dumps(row | {"codes": sample_codes}, ensure_ascii=False))
    header = {"louvre_baseline": 1, **metadata, "concepts": concepts.tolist()}
    header_text = "".join(f" {json.dumps(key)}: {json.dumps(header_value)},\n" for key, header_value in header.items())
    with protect_outputs([path], force=force):
        write_bytes(path, ("{\n" + header_text + ' "samples": [\n  ' + ",\n  ".join(lines) + "\n ]\n}\n").encode())


@dataclass(frozen=True)
class DriftGate:
    """Limits on a checkpoint's change from a baseline. The field names are keys of `monitor --json`."""

    max_drift: float | None = None
    max_margin_change: float | None = None
    max_failed: float | None = None
    """The maximum fraction of the baseline's usable samples that are unpaired. Every gate applies it; default 0.1."""

    def __post_init__(self) -> None:
        for name, limit in vars(self).items():
            # No drift exceeds 1, so a limit of 1 or more, such as 5 for 5%, would always pass.
            if limit is not None and not 0 <= limit < 1:
                raise UserError(f"--{name.replace('_', '-')} must be from 0 to under 1, such as 0.05, not {limit}.")

    @property
    def is_set(self) -> bool:
        return any(limit is not None for limit in vars(self).values())

    def evaluate_checkpoint(
        self, row: pd.Series, baseline_rows: pd.DataFrame, candidate_rows: pd.DataFrame
    ) -> dict[str, Any]:
        """Return the verdict for the checkpoint in `row`. A limit that cannot be measured fails.

        `baseline_rows` and `candidate_rows` are the samples of the baseline and of that checkpoint.
        """
        max_failed = DEFAULT_MAX_FAILED if self.max_failed is None else self.max_failed
        failed_checks, baseline_count = [], int(baseline_rows["failure"].isna().sum())
        if (unpaired_count := baseline_count - row["n_paired"]) > max_failed * baseline_count:
            failed_checks.append(
                f"{unpaired_count:,} of the baseline's {baseline_count:,} samples have no usable counterpart"
            )
        # In a directory that was not cleared, the old model's images would be paired and the new model's ignored.
        if (
            extra_count := len(candidate_rows) - len(candidate_rows.merge(baseline_rows, on=PAIRING_COLUMNS))
        ) > max_failed * baseline_count:
            failed_checks.append(
                f"the baseline has no prompt and seed for {extra_count:,} of its {len(candidate_rows):,} samples"
            )
        if row["n_paired_prompts"] < MIN_PROMPTS:
            failed_checks.append(f"fewer than {MIN_PROMPTS} prompts could be compared")
        measures = {"drift": (row["drift"], self.max_drift)}
        measures["the margin's change"] = (row["margin_change"], self.max_margin_change)
        passed_checks = []
        for name, (measured_value, limit) in measures.items():
            if limit is None:
                continue
            if math.isnan(measured_value):
                failed_checks.append(f"{name} could not be measured")
            elif abs(measured_value) > limit:
                failed_checks.append(f"{name} is {measured_value:.4f}, beyond the limit of {limit:g}")
            else:
                passed_checks.append(f"{name} is {measured_value:.4f}, within the limit of {limit:g}")
        passed_checks = passed_checks or [
            f"{row['n_paired']:,} of the baseline's {baseline_count:,} samples have a usable counterpart"
        ]
        text = (
            f"{row['checkpoint']} {'fails' if failed_checks else 'passes'} the gate: "
            f"{'; '.join(failed_checks or passed_checks)}."
        )
        verdict = {"passed": not failed_checks, "checkpoint": row["checkpoint"], "text": text}
        return verdict | vars(self) | {"max_failed": max_failed}
