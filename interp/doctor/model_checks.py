"""Running the real models once, on the sample's photographs. None of the user's images is read or sent."""

from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp

import numpy as np
from PIL import Image

from interp.autointerp.hosted_labeller import build_label_request, load_instructions
from interp.autointerp.label_selection import get_prompt_path
from interp.autointerp.labeller import Evidence
from interp.corpus.sample import load_subject_photographs
from interp.doctor.requirements import RequiredModel
from interp.llm.clients import create_client
from interp.llm.cost_estimate import CostEstimate
from interp.llm.cost_tracking import CostTracker, load_calibrated_prices
from interp.llm.online_api import OnlineExecutor
from interp.llm.retry_and_rate_limit import RateLimiter
from interp.llm.types import CallError
from interp.progress import Outcome
from interp.runtime.context import Context
from interp.runtime.spending import enforce_workspace_budget
from interp.workspace.labels import Label
from interp.workspace.request_log import get_doctor_request_log
from sae.dictionary import Dictionary
from sae.encoders import PretrainedEncoder, embed_images
from sae.errors import JobStoppedError, LouvreError
from sae.space import EncoderSpec
from steering.decoders import load_decoder
from steering.paper_results import KANDINSKY_ENCODER, KANDINSKY_NORM, OPEN_CLIP_BIG_G
from steering.prototypes import render_prototypes

MIN_EQUIVALENT_COSINE = 0.99
"""Rounding alone stays well above this, and other weights or another activation fall well below."""
_PHOTOGRAPH_COUNT = 6


class ModelChecks:
    def __init__(self, context: Context) -> None:
        self._context, self._settings = context, context.settings
        self._photographs = load_subject_photographs()
        self._test_images = list(self._photographs.values())[:_PHOTOGRAPH_COUNT]

    @cached_property
    def _embeddings(self) -> np.ndarray:
        return embed_images(self._context.encoder, self._test_images)

    def _compare_encoder(self, spec: EncoderSpec) -> tuple[float, float]:
        """Return the minimum cosine and the median norm ratio of the configured encoder's embeddings to `spec`'s."""
        embeddings, other_embeddings = (
            self._embeddings,
            embed_images(PretrainedEncoder(spec, self._settings.device), self._test_images),
        )
        if embeddings.shape != other_embeddings.shape:
            raise LouvreError(
                f"{spec.model} gives {other_embeddings.shape[1]} dimensions, and the encoder {embeddings.shape[1]}."
            )
        norms, other_norms = np.linalg.norm(embeddings, axis=1), np.linalg.norm(other_embeddings, axis=1)
        return float(((embeddings * other_embeddings).sum(1) / norms / other_norms).min()), float(
            np.median(norms / other_norms)
        )

    def check_embedding(self) -> Outcome:
        """Check the embeddings' norm, and that a reduced precision agrees with float32."""
        norm = float(np.median(np.linalg.norm(self._embeddings, axis=1)))
        precision = self._context.encoder.space.precision
        if not 0 < norm < np.inf:
            raise LouvreError(f'Embeddings have the length {norm}. Set precision = "float32" under [encoder].')
        message, details = f"Embeddings have a length of about {norm:.3g}.", {"norm": norm}
        if self._settings.encoder.model == KANDINSKY_ENCODER:
            message += f" The paper's figures imply about {KANDINSKY_NORM}."
            if not KANDINSKY_NORM / 4 < norm < KANDINSKY_NORM * 4:
                raise LouvreError(f"{message} Steering would be off by that factor. Download the model again.")
        if precision != "float32":
            details["cosine"], _ = self._compare_encoder(replace(self._settings.encoder, precision="float32"))
            message += f" In {precision} their cosine to float32 is at least {details['cosine']:.4f}."
            if not details["cosine"] >= MIN_EQUIVALENT_COSINE:
                raise LouvreError(f'{message} Use a new workspace with precision = "float32" under [encoder].')
        return Outcome("embedding", message, details)

    def check_open_clip(self) -> Outcome:
        """Check that open_clip's ViT-bigG-14 agrees with Kandinsky's encoder, so that they can share dictionaries."""
        if not RequiredModel(OPEN_CLIP_BIG_G).is_cached:
            message = f"To compare with Kandinsky's encoder: hf download {OPEN_CLIP_BIG_G} --exclude '*.bin'."
            return Outcome("open_clip", message, state="skipped")
        cosine, ratio = self._compare_encoder(EncoderSpec(OPEN_CLIP_BIG_G, "open_clip"))
        message = f"Against {OPEN_CLIP_BIG_G}: cosine at least {cosine:.4f}, and {ratio:.3f} times the length."
        if not (cosine >= MIN_EQUIVALENT_COSINE and abs(ratio - 1) < 0.05):
            raise LouvreError(f"{message} Do not use a dictionary of one with the other.")
        return Outcome("open_clip", message, {"cosine": cosine, "length_ratio": ratio})

    def check_rendering(self) -> Outcome:
        """Check that the decoder steers, using each photograph's offset from the mean embedding as a concept."""
        encoder, mean_embedding = self._context.encoder, self._embeddings.mean(0)
        norms = np.linalg.norm(self._embeddings - mean_embedding, axis=1)
        directions = (self._embeddings - mean_embedding) / norms[:, None]
        readout = np.linalg.pinv(directions, rtol=1e-4).T  # Separates the photographs even if they are similar.
        dictionary = Dictionary(
            encoder.space,
            readout,
            -readout @ mean_embedding,
            directions,
            mean_embedding,
            np.zeros(len(directions), np.float32),
        )
        decoder = load_decoder(self._settings.decoder, encoder, mean_embedding)
        (prototype,) = render_prototypes(decoder, encoder, dictionary, [0], [float(norms[0])])
        (path := Path(mkdtemp(prefix="louvre-doctor-")) / "sphere.webp").write_bytes(prototype.webp)
        subject = next(iter(self._photographs))
        details = {"path": str(path), "flag": prototype.flag, "rise_rank": prototype.rise_rank}
        if prototype.flag != "ok" or prototype.rise_rank > 1:
            problem = "is nearer to another photograph" if prototype.flag == "ok" else f"is {prototype.flag}"
            return Outcome("render", f"A sphere steered toward {subject} {problem}: see {path}.", details, "failed")
        return Outcome("render", f"A sphere steered toward {subject} moved that way: see {path}.", details)

    def check_labelling(self) -> Outcome:
        """Label images of a cat with the configured labeller, and report the label."""
        cat_images = [image for subject, image in self._photographs.items() if subject.startswith("a cat")]
        other_images = [image for subject, image in self._photographs.items() if not subject.startswith("a cat")]
        evidence = Evidence(
            0, [*cat_images, *(image.transpose(Image.Transpose.FLIP_LEFT_RIGHT) for image in cat_images)]
        )
        settings = self._settings.label
        if settings.provider == "clip":
            from interp.autointerp.text_tower import TextLabeller
            from sae.text_towers import TextTower

            direction = self._embeddings[:1] - self._embeddings[1:].mean(0)
            tower = TextTower(self._settings.encoder, self._settings.device)
            (label,) = TextLabeller(settings.source, direction / np.linalg.norm(direction), tower).label([evidence])
        elif settings.is_hosted:
            label = self._request_hosted_label(evidence)
        else:
            from interp.autointerp.local_vlm import LocalLabeller

            (label,) = LocalLabeller(settings.model, other_images[:8], self._settings.device).label([evidence])
        message = f"{settings.source} calls images of a cat {label.name!r}."
        if label.runners_up:
            message += f" Next: {', '.join(label.runners_up[:3])}."
        return Outcome("naming", message, {"name": label.name, "cost": self._context.budget.spent})

    def _request_hosted_label(self, evidence: Evidence) -> Label:
        context, model, hosted_settings = self._context, self._settings.label, self._settings.hosted
        request = build_label_request(load_instructions(get_prompt_path(context)), evidence, lambda _: evidence)
        client, prices = create_client(model, hosted_settings), load_calibrated_prices(context, "doctor", model)
        estimate = CostEstimate(model, prices, batch=False, image_description="the built-in sample's images")
        estimate.add_request(request)
        estimate.confirm_spending(context)
        with ExitStack() as stack:
            is_persistent = context.store.exists() or hosted_settings.budget is not None
            root = context.store.root if is_persistent else Path(stack.enter_context(TemporaryDirectory()))
            stack.enter_context(enforce_workspace_budget(context))
            stack.enter_context((request_log := get_doctor_request_log(root)).open())
            request_log.fail_interrupted_calls("doctor")
            cost_tracker = CostTracker(request_log, context.budget, prices, "doctor", model.source)
            executor = OnlineExecutor(client, cost_tracker, RateLimiter(None), concurrency=1)
            stack.callback(executor.close, context.progress)
            try:
                chat_result = executor.send_probe(request, max_attempts=1)
            except CallError as error:
                raise LouvreError(f"{model.source} gave no answer: {error}") from None
            except JobStoppedError as error:
                raise LouvreError(str(error)) from None
            if chat_result.value is None:
                call = request_log.get_latest_call(request.compute_key(model.source))
                raise LouvreError(
                    f"The reply of {model.source} was {chat_result.status} ({call and call['reason']}). Try another "
                    "--model."
                )
        return chat_result.value.to_label()
