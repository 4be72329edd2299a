"""Which checks apply, and in which order. A failed check does not stop the others."""

from collections.abc import Callable, Iterator
from functools import partial

from interp.doctor import requirements as needs
from interp.progress import Outcome, run_isolated_stage
from interp.runtime.context import NO_IMAGES_MESSAGE, Context
from steering.paper_results import KANDINSKY_ENCODER


def run_checks(context: Context, *, deep: bool) -> Iterator[Outcome]:
    """Yield the outcome of each check. With `deep`, also run each cached model once."""
    yield run_isolated_stage("device", partial(needs.check_device, context))
    download_bytes, counted_models = 0, set[needs.RequiredModel]()
    for role, required_models in needs.get_required_models(context).items():
        yield (outcome := run_isolated_stage(role, partial(needs.check_weights, role, required_models, counted_models)))
        download_bytes += outcome.details.get("download", 0)
    for job, model in needs.get_hosted_jobs(context).items():
        yield run_isolated_stage(job, partial(needs.check_api_key, context, job, model))
    yield run_isolated_stage("disk", partial(needs.check_disk_space, context, download_bytes))
    yield from needs.check_extras()
    if deep and context.has_images:
        yield from _run_model_checks(context)
    elif deep:
        yield Outcome("embedding", NO_IMAGES_MESSAGE, state="skipped")


def _run_model_checks(context: Context) -> Iterator[Outcome]:
    from interp.doctor.model_checks import ModelChecks

    model_checks, models, settings = ModelChecks(context), needs.get_required_models(context), context.settings

    def run_check_if_cached(name: str, check: Callable[[], Outcome], *roles: str) -> Outcome:
        if missing_models := [model for role in roles for model in models.get(role, []) if not model.is_cached]:
            return Outcome(
                name, f"Not tried, since {missing_models[0]} is not cached. `louvre run` downloads it.", state="skipped"
            )
        return run_isolated_stage(name, check)

    yield run_check_if_cached("embedding", model_checks.check_embedding, "encoder")
    if settings.encoder.model == KANDINSKY_ENCODER or settings.decoder != "inversion":
        yield run_check_if_cached("open_clip", model_checks.check_open_clip, "encoder")
    yield run_check_if_cached("render", model_checks.check_rendering, "encoder", "decoder")
    yield run_check_if_cached(
        "naming", model_checks.check_labelling, "encoder" if settings.label.provider == "clip" else "label"
    )
