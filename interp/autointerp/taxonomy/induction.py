"""The `taxonomy` job: induce a tree once, and on later runs only assign new labels to it."""

from collections import Counter, defaultdict
from dataclasses import replace
from typing import Any, NamedTuple

from interp.autointerp.label_resolution import LabelResolver
from interp.autointerp.taxonomy import hosted
from interp.autointerp.taxonomy.items import TaxonomyItem, list_taxonomy_items, merge_synonyms
from interp.llm.cost_estimate import make_local_dry_run_outcome
from interp.llm.pricing import get_max_prompt_bytes
from interp.llm.request_runner import RequestRunner
from interp.llm.types import ChatRequest
from interp.progress import Outcome
from interp.runtime.context import Context
from interp.settings import TaxonomySettings
from interp.text import format_count
from interp.workspace.taxonomies import LEXICON, LabelText, Placement, TaxonomyStore, TaxonomyTree
from sae.errors import JobStoppedError

JOB_NAME = "taxonomy"
_MAX_FAILED_FRACTION = 0.05  # A few failed requests do not prevent a tree from being activated.


class _InductionPlan(NamedTuple):
    context: Context
    """The context whose settings select the model to use."""
    tree: TaxonomyTree | None
    """The tree to assign labels to, or None to induce a new one."""
    seeded: bool


def build_taxonomy(context: Context, *, redo: bool = False, allow_switch: bool = False) -> Outcome:
    """Assign all labels to the active tree, inducing one if there is none or `redo` is true.

    `allow_switch` means that the command explicitly set a provider, model or start, and so may change the tree.
    """
    outcome = _update_taxonomy(context, redo=redo, allow_switch=allow_switch)
    # A dry run reports a cost even if there is nothing to do.
    return (
        replace(outcome, details=make_local_dry_run_outcome(JOB_NAME, "").details | outcome.details)
        if context.budget.dry_run
        else outcome
    )


def _update_taxonomy(context: Context, *, redo: bool, allow_switch: bool) -> Outcome:
    dictionary_store, dry_run = context.get_dictionary_store(), context.budget.dry_run
    taxonomy_store = TaxonomyStore(dictionary_store)
    if allow_switch and context.settings.taxonomy.provider == LEXICON and taxonomy_store.get_active_tree():
        if dry_run:
            return make_local_dry_run_outcome(JOB_NAME, "go back to the lexicon's categories")
        with dictionary_store.lock_artefact(JOB_NAME):
            taxonomy_store.set_active_tree(None)
    if _plan_induction(context, redo=redo, allow_switch=allow_switch) is None:
        return _summarize_taxonomy(context)
    with dictionary_store.lock_artefact(JOB_NAME):
        plan = _plan_induction(context, redo=redo, allow_switch=allow_switch)  # Another job may have ended meanwhile.
        if not (plan and (taxonomy_items := list_taxonomy_items(dictionary_store, LabelResolver(dictionary_store)))):
            return _summarize_taxonomy(context)
        stored_placements = taxonomy_store.get_placements(plan.tree) if plan.tree else {}
        if pending_texts := [
            taxonomy_item.label_text
            for taxonomy_item in taxonomy_items
            if taxonomy_item.label_text not in stored_placements
        ]:
            if plan.context.settings.taxonomy.is_hosted:
                return _classify_with_hosted_model(plan, taxonomy_items, pending_texts, retry=redo)
            if dry_run:
                return make_local_dry_run_outcome(
                    JOB_NAME,
                    f"{'assign' if plan.tree else 'induce a tree from'} {format_count(len(pending_texts), 'label')}",
                )
            _classify_with_local_model(plan, taxonomy_items)
        elif plan.tree != taxonomy_store.get_active_tree():
            if dry_run:
                return make_local_dry_run_outcome(JOB_NAME, "go back to an earlier tree")
            taxonomy_store.set_active_tree(plan.tree)
    return _summarize_taxonomy(context)


def _plan_induction(context: Context, *, redo: bool, allow_switch: bool) -> _InductionPlan | None:
    """Return the plan, or None if the settings select no model that may modify this dictionary's tree."""
    taxonomy_store, settings = TaxonomyStore(context.get_dictionary_store()), context.settings.taxonomy
    active_tree, stored_trees = taxonomy_store.get_active_tree(), taxonomy_store.list_trees()
    is_pinned = not allow_switch and any(tree.finished for tree in stored_trees)
    if (
        is_pinned
        and not (redo and settings.provider != LEXICON)
        and settings.source != (active_tree and active_tree.source)
    ):
        # The default local model is free and sends no data, so only it can be used without being selected.
        default_settings = TaxonomySettings(provider="local")
        if not active_tree or active_tree.source != default_settings.source:
            return None
        context = context.with_flags(
            taxonomy={"provider": "local", "model": default_settings.model, "embedder": settings.embedder}
        )
        settings = context.settings.taxonomy
    if settings.provider == LEXICON:
        return None
    seeded = settings.start == "paper"
    if (
        active_tree
        and active_tree.source == settings.source
        and not ((allow_switch or redo) and context.has_override(JOB_NAME, "start"))
    ):
        seeded = active_tree.seeded
    matching_trees = [tree for tree in stored_trees if (tree.source, tree.seeded) == (settings.source, seeded)]
    matching_trees = [tree for tree in matching_trees if tree.finished or not _is_all_unassigned(taxonomy_store, tree)]
    # A redo resumes an unfinished tree. Without --redo, a finished tree is reused.
    if redo:
        usable_trees = [tree for tree in matching_trees[-1:] if not tree.finished]
    else:
        usable_trees = [tree for tree in matching_trees if tree.finished] or matching_trees
    return _InductionPlan(
        context, active_tree if active_tree in usable_trees else next(reversed(usable_trees), None), seeded
    )


def build_placeholder_requests(context: Context, label_count: int, *, redo: bool = False) -> list[ChatRequest]:
    """Return the requests of a hosted taxonomy after `label_count` more labels are added, for a cost estimate."""
    plan, dictionary_store = _plan_induction(context, redo=redo, allow_switch=False), context.get_dictionary_store()
    if not (plan and plan.context.settings.taxonomy.is_hosted):
        return []
    taxonomy_store = TaxonomyStore(dictionary_store)
    taxonomy_items = list_taxonomy_items(
        dictionary_store, LabelResolver(dictionary_store)
    ) + hosted.build_placeholder_items(label_count)
    stored_placements = taxonomy_store.get_placements(plan.tree) if plan.tree else {}
    if not (
        pending_texts := [
            taxonomy_item.label_text
            for taxonomy_item in taxonomy_items
            if taxonomy_item.label_text not in stored_placements
        ]
    ):
        return []
    return list(
        hosted.build_initial_requests(
            plan.tree,
            taxonomy_items,
            pending_texts,
            len(taxonomy_store.list_trees()) + 1,
            seeded=plan.seeded,
            max_prompt_bytes=get_max_prompt_bytes(plan.context.settings.taxonomy, plan.context.settings.hosted),
        )
    )


def _classify_with_local_model(plan: _InductionPlan, taxonomy_items: list[TaxonomyItem]) -> None:
    from interp.autointerp.taxonomy.local import LocalTaxonomyBuilder

    taxonomy_store, classifier = (
        TaxonomyStore(plan.context.get_dictionary_store()),
        LocalTaxonomyBuilder(plan.context, taxonomy_items),
    )
    tree, stored_placements = plan.tree, taxonomy_store.get_placements(plan.tree) if plan.tree else {}
    new_placements: dict[LabelText, Placement] = {}
    # Local induction is cheap, so a tree that a crash left empty is induced again.
    if tree is None or not stored_placements:
        categories, new_placements = classifier.induce_tree(seeded=plan.seeded)
        tree = taxonomy_store.create_tree(plan.context.settings.taxonomy.source, plan.seeded, categories)
    new_placements |= classifier.assign_labels(tree, stored_placements | new_placements)
    taxonomy_store.add_placements(
        tree,
        merge_synonyms(
            taxonomy_items,
            stored_placements,
            new_placements,
            classifier.find_synonym_pairs(stored_placements, new_placements),
        ),
    )
    _activate_tree(taxonomy_store, tree)


def _classify_with_hosted_model(
    plan: _InductionPlan, taxonomy_items: list[TaxonomyItem], pending_texts: list[LabelText], *, retry: bool
) -> Outcome:
    """Run `plan` with a hosted model.

    Placements are saved when the job ends or stops. If it is killed, the next run recovers them from the request log.
    """
    context, tree, seeded = plan
    taxonomy_store, runner = (
        TaxonomyStore(context.get_dictionary_store()),
        RequestRunner(context, JOB_NAME, context.settings.taxonomy, retry=retry),
    )
    version, unsent_texts, assigner, stop_error = len(taxonomy_store.list_trees()) + 1, pending_texts, None, None
    if tree:
        assigner = hosted.HostedAssigner(runner, tree, context.progress)
        assigner.recover_from_log(pending_texts)
        unsent_texts = [label_text for label_text in pending_texts if label_text not in assigner.placements]
    if dry_run_outcome := runner.confirm_cost(
        hosted.build_initial_requests(
            tree, taxonomy_items, unsent_texts, version, seeded=seeded, max_prompt_bytes=runner.max_prompt_bytes
        )
    ):
        return dry_run_outcome
    try:
        with runner.open():
            tree = tree or taxonomy_store.create_tree(
                runner.source, seeded, hosted.propose_categories(runner, taxonomy_items, version, seeded=seeded)
            )
            assigner = assigner or hosted.HostedAssigner(runner, tree, context.progress)
            assigner.assign_labels(taxonomy_items, pending_texts)
    except JobStoppedError as error:
        stop_error = error
    remaining_count = len(pending_texts)
    if tree and assigner:
        taxonomy_store.add_placements(
            tree,
            merge_synonyms(
                taxonomy_items, taxonomy_store.get_placements(tree), assigner.placements, assigner.synonym_pairs
            ),
        )
        remaining_count -= len(assigner.placements)
        if remaining_count <= (
            0 if stop_error else _MAX_FAILED_FRACTION * len(taxonomy_items)
        ) and not _is_all_unassigned(taxonomy_store, tree):
            _activate_tree(taxonomy_store, tree)
    report = _summarize_taxonomy(context)
    details = report.details | {"asked_again": assigner.retried_count if assigner else 0, "left": remaining_count}
    if tree and tree.id == getattr(taxonomy_store.get_active_tree(), "id", None):
        retry_hint = "the same model and no --redo" if retry else "the same model"
        return runner.build_outcome(f"{report.message}\n ", details, stop_error, retry_hint=retry_hint)
    reason = (
        f"{format_count(remaining_count, 'label')} still to assign"
        if remaining_count
        else "the model placed no label in it"
    )
    outcome = runner.build_outcome(
        f"The new tree is not active: {reason}. The categories are unchanged.", details, stop_error
    )
    return outcome if stop_error else replace(outcome, state="failed")


def _is_all_unassigned(taxonomy_store: TaxonomyStore, tree: TaxonomyTree) -> bool:
    """Return whether `tree` has placements and all of them are unassigned."""
    return {placement.category for placement in taxonomy_store.get_placements(tree).values()} == {None}


def _activate_tree(taxonomy_store: TaxonomyStore, tree: TaxonomyTree) -> None:
    if tree.id != getattr(taxonomy_store.get_active_tree(), "id", None):
        taxonomy_store.set_active_tree(tree)


def _summarize_taxonomy(context: Context) -> Outcome:
    resolver, settings = LabelResolver(context.get_dictionary_store()), context.settings.taxonomy
    summary, resolved_labels = resolver.summarize_tree(), resolver.resolve_labels().values()
    if not (summary.assigned_count or resolver.tree):
        return Outcome(JOB_NAME, "No concept has a label to classify.", state="skipped")
    counts_by_category: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for label in resolved_labels:
        if label.category:
            counts_by_category[label.category.name][label.subcategory or ""] += 1
    details: dict[str, Any] = {
        "concepts": summary.assigned_count,
        "aesthetic": sum(bool(label.category and label.aesthetic and not label.excluded) for label in resolved_labels),
        "induced": summary.induced,
        "source": summary.source,
        "merged": sum(label.synonym_of is not None for label in resolved_labels),
        "unassigned": sum(not label.category and label.label_text in resolver.placements for label in resolved_labels),
        "waiting": summary.pending_count,
        "tree": {
            name: dict(subcategory_counts.most_common())
            for name, subcategory_counts in sorted(counts_by_category.items())
        },
    }
    lines = [
        f"{format_count(summary.assigned_count, 'concept')} placed {summary.origin}, {details['aesthetic']:,} of them "
        "aesthetic."
    ]
    if summary.induced:
        lines[0] += f" {details['merged']:,} merged as synonyms, {details['unassigned']:,} left unassigned."
    for name, subcategory_counts in details["tree"].items():
        breakdown = (
            ", ".join(
                f"{subcategory} {concept_count:,}"
                for subcategory, concept_count in subcategory_counts.items()
                if subcategory
            )
            if summary.induced
            else ""
        )
        lines.append(f"{name}: {sum(subcategory_counts.values()):,}{breakdown and f' ({breakdown})'}")
    if summary.pending_count:
        provider, _, model = summary.source.partition(":")
        lines.append(
            f"Not placed yet: {format_count(summary.pending_count, 'concept')}. Run `louvre taxonomy` with --provider "
            f"{provider} and --model {model}."
        )
    if settings.provider != LEXICON and settings.source != summary.source:
        lines.append(f"The settings name {settings.source}. `louvre taxonomy --redo` has it induce a tree instead.")
    return Outcome(JOB_NAME, "\n  ".join(lines), details)
