"""Spending across commands: the workspace's budget, and the messages about cost and remaining work."""

import json
import re
from collections import Counter

import pytest

from interp import Workspace
from interp.exemplars.image_lookup import ImageLookup
from interp.progress import Progress
from interp.runtime.budget import format_usd, round_up_usd
from interp.workspace.errors import CorruptFileError, LockHeldError
from sae.errors import UserError
from tests.support.mock_llm_server import COST_PER_CALL


@pytest.fixture
def label_concepts(workspace_copy, server):
    return lambda top=20, **options: workspace_copy.label(
        top, **{"yes": True} | server.get_api_options("gemini") | options
    )


def set_budget(workspace, budget_usd):
    (workspace.path / "louvre.toml").write_text(f"[hosted]\nbudget = {budget_usd}\n")


def test_budget_with_repeated_commands_is_not_exceeded(workspace_copy, server, label_concepts):
    set_budget(workspace_copy, 0.015)
    outcomes = [label_concepts(max_cost=0.01) for _ in range(4)]
    assert {outcome.state for outcome in outcomes} == {"stopped"}
    assert "pass --max-cost" in outcomes[0].message and "raise `budget`" in outcomes[-1].message
    assert 0.007 < server.bill <= 0.015 and outcomes[-1].details["cost"] == 0
    assert workspace_copy.status().spending.left == pytest.approx(0.015 - server.bill)
    set_budget(workspace_copy, 1)
    assert label_concepts().state == "done" and len(server.calls) == 20


def test_budget_applies_across_jobs_and_dictionaries(workspace_copy, server, label_concepts):
    label_concepts()
    other_workspace = Workspace(workspace_copy.path, dictionary=workspace_copy.train(seed=1).details["id"])
    set_budget(workspace_copy, 20 * COST_PER_CALL + 0.001)
    options = server.get_api_options("gemini") | {"yes": True}
    for outcome in (
        other_workspace.label(5, **options),
        workspace_copy.taxonomy(**options),
        workspace_copy.score(5, **options),
    ):
        assert outcome.state == "stopped" and "pass the budget" in outcome.message
    assert len(server.calls) == 20 and other_workspace.status().spending.spent == pytest.approx(server.bill)


def test_corrupt_request_log_blocks_only_spending_under_budget(workspace_copy, server, label_concepts):
    label_concepts(2)
    other_workspace = Workspace(workspace_copy.path, dictionary=workspace_copy.train(seed=1).details["id"])
    corrupt_store = workspace_copy._create_context().get_dictionary_store()
    corrupt_store.request_log.path.write_bytes(b"no database" * 500)
    assert f"leaves out the damaged ledger of {corrupt_store.id}" in str(other_workspace.status().spending)
    set_budget(workspace_copy, 5)
    with pytest.raises(CorruptFileError):
        other_workspace.label(2, yes=True, **server.get_api_options("gemini"))
    assert len(server.calls) == 2


def test_label_with_budget_still_requires_confirmation(workspace_copy, server, label_concepts):
    set_budget(workspace_copy, 5)
    with pytest.raises(UserError, match="Nothing was spent"):
        label_concepts(yes=False)
    assert not server.calls


def test_label_with_locked_budget_raises(workspace_copy, server, label_concepts):
    set_budget(workspace_copy, 5)
    with workspace_copy._store.lock_artefact("budget"), pytest.raises(LockHeldError, match="the budget"):
        label_concepts()
    assert not server.calls


def test_running_batches_count_once_against_budget(workspace_copy, server, label_concepts):
    set_budget(workspace_copy, 0.03)
    server.batch_state = lambda batch: "RUNNING"
    first_outcome = label_concepts(batch=True, wait=False)
    sent_count, spending = len(server.calls), workspace_copy.status().spending
    assert f"{20 - sent_count} did not fit" in first_outcome.message and first_outcome.details["left"] == 19
    assert spending.spent == pytest.approx(COST_PER_CALL) and 0.025 < spending.set_aside <= 0.03 - COST_PER_CALL
    assert f"Batches hold {sent_count - 1} requests to gemini" in workspace_copy.status().warnings[0]
    assert (
        "collect the running batches" in workspace_copy.taxonomy(yes=True, **server.get_api_options("gemini")).message
    )
    label_concepts(batch=True, wait=False)
    assert len(server.calls) == sent_count
    server.batch_state = lambda batch: "SUCCEEDED"
    assert label_concepts(batch=True).state == "done"
    final_status = workspace_copy.status()
    assert (
        final_status.spending.spent == pytest.approx(server.bill)
        and not final_status.spending.set_aside
        and not final_status.warnings
    )


def test_status_reports_spending_by_job_and_assumed_cost(
    workspace_copy, server, label_concepts, louvre, ranked_concepts
):
    assert "Spent" not in louvre("status", "-w", workspace_copy.path)[1]
    server.fault = lambda call: "no usage" if call.concept == ranked_concepts[1] else None
    label_concepts(5)
    server.answer = lambda call: "no ratings"
    # Rounding decides which concept ranks first, and a rare one has too few unseen images to be scored.
    workspace_copy.score("all", yes=True, **server.get_api_options("gemini"))
    spending = json.loads(louvre("status", "-w", workspace_copy.path, "--json")[1])["spending"]
    assert spending["assumed"] > 5 * COST_PER_CALL and spending["budget"] is spending["left"] is None
    assert spending["by_job"] == pytest.approx(
        {"label": 4 * COST_PER_CALL + spending["assumed"], "score": server.bill - 5 * COST_PER_CALL}
    )
    assert re.search(
        r"Spent in all: \S+ \(label \S+, score \S+\)\. Of that", louvre("status", "-w", workspace_copy.path)[1]
    )


def test_label_stopped_at_max_cost_reports_remaining_work(workspace_copy, server, label_concepts):
    outcome = label_concepts(max_cost=0.01)
    assert f"{20 - len(server.calls)} concepts to go" in outcome.message
    assert "repeat the command that began it" in workspace_copy.status().warnings[0]
    assert "Spent in all: $0.015." in label_concepts().message and not workspace_copy.status().warnings


def test_dry_run_reports_requests_covered_by_max_cost(server, label_concepts):
    message = label_concepts(dry_run=True, max_cost=0.012).message
    label_concepts(max_cost=0.012)
    assert abs(int(re.search(r"--max-cost covers about (\d+)", message)[1]) - len(server.calls)) <= 2
    assert "covers none" in label_concepts(dry_run=True, max_cost=0).message
    assert "covers" not in label_concepts(dry_run=True, max_cost=1).message


def test_dry_run_with_batches_reports_round_count(server, label_concepts):
    assert "rounds" not in label_concepts(dry_run=True, batch=True, max_cost=1).message
    message = label_concepts(dry_run=True, batch=True, max_cost=0.03).message
    label_concepts(batch=True, max_cost=0.03)
    assert f"about {len(server.batches)} rounds" in message and len(server.batches) > 1


def test_dry_run_deduplicates_only_previewed_concepts(label_concepts, monkeypatch):
    calls, original_method = [], ImageLookup.select_distinct_rows
    monkeypatch.setattr(
        ImageLookup, "select_distinct_rows", lambda *arguments: calls.append(1) or original_method(*arguments)
    )
    assert label_concepts(dry_run=True).details["requests"] == 20 and len(calls) == 4


def test_retry_beyond_default_top_labels_only_failed_concepts(server, label_concepts, ranked_concepts, monkeypatch):
    monkeypatch.setattr("interp.api.labels.DEFAULT_TOP", 5)
    server.fault = lambda call: "prose" if call.concept == ranked_concepts[8] else None
    label_concepts(10)
    server.fault = lambda call: None
    assert label_concepts(5, retry=True).details["labelled"] == 0
    assert label_concepts(None, retry=True).details["labelled"] == 1
    assert Counter(call.concept for call in server.calls) == Counter([*ranked_concepts[:10], ranked_concepts[8]])


def test_label_without_provider_prints_hint(workspace_copy, label_concepts, louvre, labellers):
    label_concepts(5)
    assert (
        "Keeping 5 labels from a hosted model" in louvre("label", "-w", workspace_copy.path, "--top", "5", "--redo")[2]
    )
    assert (
        "A hosted model needs --provider"
        in louvre("label", "-w", workspace_copy.path, "--top", "20", "--max-cost", "1")[2]
    )


@pytest.fixture
def expensive_call_cost(monkeypatch):
    """The cost of a call to a server that bills 37,000 input tokens for each."""
    monkeypatch.setattr("tests.support.mock_llm_server.REPLY_TOKEN_COUNTS", (37_000, 100, 20))
    return (37_000 * 0.30 + 120 * 2.50) / 1e6


@pytest.mark.parametrize(("yes", "batch"), [(False, False), (True, False), (True, True)])
def test_confirmation_caps_job_at_highest_estimate(
    server, label_concepts, monkeypatch, expensive_call_cost, yes, batch
):
    monkeypatch.setattr(Progress, "confirm", lambda self, question: True)
    highest_estimate = label_concepts(dry_run=True, batch=batch).details["most"]
    outcome = label_concepts(yes=yes, batch=batch)
    assert outcome.state == "stopped" and "pass the highest estimate" in outcome.message
    assert highest_estimate / 2 < outcome.details["cost"] <= highest_estimate
    assert label_concepts(yes=yes, batch=batch).state == "done" and len(server.calls) == 20


def test_logged_token_counts_correct_later_estimates(workspace_copy, server, label_concepts, expensive_call_cost):
    label_concepts(1)
    assert label_concepts(dry_run=True).details["cost"] == pytest.approx(19 * expensive_call_cost)
    other_workspace = Workspace(workspace_copy.path, dictionary=workspace_copy.train(seed=1).details["id"])
    options = server.get_api_options("gemini") | {"dry_run": True}
    for estimate in (other_workspace.label(5, **options).details, workspace_copy.score("all", **options).details):
        assert estimate["input_tokens"] == 37_000 * estimate["requests"] > 0


def test_logged_token_counts_correct_later_reservations(workspace_copy, server, label_concepts, expensive_call_cost):
    label_concepts(1)
    assert label_concepts(max_cost=0.9 * expensive_call_cost).details["cost"] == 0
    set_budget(workspace_copy, 4.9 * expensive_call_cost)
    for _ in range(3):
        label_concepts()
    assert 2 <= len(server.calls) <= 4


@pytest.mark.parametrize(("amount", "expected"), [(1.2049, "$1.21"), (0.01201, "$0.013"), (0.0999, "$0.10")])
def test_round_up_usd_matches_displayed_precision(amount, expected):
    assert format_usd(round_up_usd(amount)) == expected and round_up_usd(amount) == float(expected[1:])
