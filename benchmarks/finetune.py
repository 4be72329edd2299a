"""Whether fine-tuning moves a generator's profile: `python benchmarks/finetune.py SOURCE DIR`.

SOURCE is a workspace, or an image directory with a catalog, that has artworks with movements and photographs. DIR
stores all outputs, so a second run only checks and prints. The first takes about 13 minutes of one core.

A tiny Stable Diffusion is trained on the photographs. `Workspace.finetune` then makes each adapter, and
`Workspace.monitor` loads it and profiles fresh samples. Two experiments:

- The loss: the same random photographs at each weight, with the artworks as the target, or else the photographs.
- The data: no loss, and `select`'s images for the largest movement against as many random ones from the same pool.

Two checks are independent of the loss: the profile after JPEG compression, and a ResNet probe's artwork score.
"""

import io
import shutil
import sys
from pathlib import Path

import diffusers
import numpy as np
import pandas as pd
import torch
from PIL import Image
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_score
from tiny_diffusion import IMAGE_SIZE, train_pipeline

from interp import Workspace
from interp.workspace.monitor_runs import SampleSet
from interp.workspace.store import MANIFEST_FILE, Store
from sae.encoders import PretrainedEncoder, embed_images
from sae.images import crop_centre_square, read_image
from sae.space import EncoderSpec
from steering.lora import ADAPTER_FILE_NAME

WEIGHTS, SEEDS = (0, 0.03, 0.1, 1), (1, 2, 3)
IMAGE_COUNT = 100
TRAINING_OPTIONS = {"steps": 50, "learning_rate": 5e-3, "monitor": False}
SAMPLING_OPTIONS = {"limit": 48, "batch_size": 16, "arguments": {"num_inference_steps": 10, "guidance_scale": 1}}


def prepare_workspace(source: Path, directory: Path) -> Workspace:
    if (source / MANIFEST_FILE).exists() and not (directory / "workspace").exists():
        shutil.copytree(source, directory / "workspace")
    workspace = Workspace(directory / "workspace")
    if not (source / MANIFEST_FILE).exists():
        workspace.add(source)
        if workspace.status().get_stage_state("train") != "done":
            workspace.train()
    workspace.index()
    if not (directory / "model").exists():
        train_pipeline(load_thumbnails(workspace), load_thumbnails(workspace, "photo")).save_pretrained(
            directory / "model"
        )
    return workspace


def load_thumbnails(workspace: Workspace, kind: str | None = None, limit: int | None = None) -> list[Image.Image]:
    reader = workspace.read()
    rows = reader.images.query("status == 'ok'").drop_duplicates("image_id")
    rows = rows[rows.kind == kind] if kind else rows
    image_ids = rows.image_id.sample(min(limit, len(rows)), random_state=0) if limit else rows.image_id
    return [read_image(reader.read_thumbnail(image_id)) for image_id in image_ids]


def train_adapters(workspace: Workspace, directory: Path) -> pd.DataFrame:
    """Train the adapters that are missing from `directory`. Each seed samples different random images."""
    movement = workspace.read().images.query("kind == 'artwork'").movement.mode()[0]
    pool = workspace.selection(f"movement={movement}", 10**9)
    print(
        f"Of select's {IMAGE_COUNT} for {movement}, {pool.kind[:IMAGE_COUNT].eq('artwork').mean():.0%} are artworks",
        end="",
    )
    print(f"; of the pool, {pool.kind.eq('artwork').mean():.0%}.")
    rows = []
    for seed in SEEDS:
        photographs = pool[pool.kind == "photo"].sort_values("path").sample(IMAGE_COUNT, random_state=seed)
        runs = {f"weight {weight}": (photographs, {"weight": weight}) for weight in WEIGHTS}
        runs["photo target"] = (photographs, {"weight": 0.1, "like": "photo"})
        runs["all concepts"] = (photographs, {"weight": 0.1, "all_concepts": True})
        runs["random images"] = (pool.sort_values("path").sample(IMAGE_COUNT, random_state=seed), {})
        runs["selected images"] = (pool[:IMAGE_COUNT], {})
        for name, (images, loss_options) in runs.items():
            label = f"{name} seed {seed}".replace(" ", "_")
            output, catalog = directory / "adapters" / label, directory / f"{label}.csv"
            if not (output / ADAPTER_FILE_NAME).exists():
                images[["path"]].to_csv(catalog, index=False)
                loss_arguments = {"like": "artwork", **loss_options} if loss_options.get("weight") else {}
                print(
                    workspace.finetune(
                        directory / "model", catalog, output, seed=seed, **loss_arguments, **TRAINING_OPTIONS
                    ),
                    flush=True,
                )
            rows.append({"run": name, "seed": seed, "checkpoint": label, "adapter": output / ADAPTER_FILE_NAME})
    return pd.DataFrame(rows)


class SampleMetrics:
    """Metrics of a set of samples that the monitor does not report."""

    def __init__(self, workspace: Workspace) -> None:
        self._loss = workspace.profile_loss("artwork").eval()
        self._resnet = PretrainedEncoder(EncoderSpec("timm/resnet18.a1_in1k", "timm"))
        real_images = [
            [crop_centre_square(image, IMAGE_SIZE) for image in load_thumbnails(workspace, kind, 300)]
            for kind in ("photo", "artwork")
        ]
        features, is_artwork = (
            embed_images(self._resnet, real_images[0] + real_images[1]),
            np.repeat([0, 1], list(map(len, real_images))),
        )
        self._probe = LogisticRegression(C=0.3, max_iter=1000).fit(features, is_artwork)
        accuracy = cross_val_score(self._probe, features, is_artwork).mean()
        print(f"ResNet-18 tells {accuracy:.0%} of held-out artworks and photographs apart at {IMAGE_SIZE} px.")

    @torch.no_grad()
    def _encode_images(self, images: list[Image.Image]) -> torch.Tensor:
        pixels = torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2) / 255
        return torch.cat([self._loss.compute_codes(batch) for batch in pixels.split(4)])

    def __call__(self, images: list[Image.Image]) -> dict[str, float]:
        files = [io.BytesIO() for _ in images]
        for image, file in zip(images, files, strict=True):
            image.save(file, "JPEG", quality=75)
        codes, jpeg_codes = (
            self._encode_images(images),
            self._encode_images([read_image(file.getvalue()) for file in files]),
        )
        concept_mask, features = self._loss.concept_indices, embed_images(self._resnet, images)
        return {
            "distance": self._loss.compute_distance(codes).item(),
            "jpeg": torch.cosine_similarity(
                jpeg_codes.mean(0)[concept_mask], self._loss.target[concept_mask], 0
            ).item(),
            "resnet": self._probe.decision_function(features).mean(),
            "variety": codes[:, concept_mask].var(0).sum().sqrt().item(),
        }


def main(source: Path, directory: Path) -> None:
    diffusers.logging.set_verbosity_error()  # It would warn that each prompt is truncated.
    diffusers.logging.disable_progress_bar()
    workspace = prepare_workspace(source, directory)
    runs = train_adapters(workspace, directory)
    workspace.monitor(
        list(runs.adapter), base=directory / "model", name="benchmark", like=["artwork"], **SAMPLING_OPTIONS
    )
    monitor_run, compute_metrics = workspace.read_monitor("benchmark"), SampleMetrics(workspace)
    samples = {
        label: list(map(read_image, sorted(SampleSet(Store(workspace.path), key).path.glob("images/*.png"))))
        for label, key in monitor_run.summary["samples"].items()
    }
    table = monitor_run.checkpoints.set_index("checkpoint")
    table = table.join(pd.DataFrame({label: compute_metrics(images) for label, images in samples.items()}).T)
    metrics = ["target", "photo", "margin", "distance", "jpeg", "resnet", "variety"]
    print("The base model:", table.loc["base", metrics].astype(float).round(3).to_dict())
    changes = table[metrics] - table.loc["base", metrics]
    changes = runs.join(changes.join(table[["target_change_low", "target_change_high", "n_moved"]]), on="checkpoint")
    changes = changes.drop(columns=["checkpoint", "adapter"]).set_index(["run", "seed"]).astype(float)
    print(f"Changes from it:\n{changes.round(3).to_string()}")
    print(f"Means over seeds:\n{changes.groupby('run', sort=False).mean().round(3).to_string()}")
    displayed_labels = ["base", *runs.checkpoint[runs.seed == SEEDS[0]]]
    Image.fromarray(np.vstack([np.hstack(samples[label][:12]) for label in displayed_labels])).save(
        directory / "samples.png"
    )
    print(f"{directory / 'samples.png'} has a row for each of {', '.join(displayed_labels)}.")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
