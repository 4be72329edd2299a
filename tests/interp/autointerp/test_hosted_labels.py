"""The `label` job through the real Gemini and OpenAI clients, against a loopback server."""

import io
import json
import socket
import threading
import time
from collections import Counter

import numpy as np
import pytest
from PIL import Image

from interp import Workspace
from interp.corpus.sample import build_sample
from interp.workspace.scores import Score, ScoreStore
from sae.errors import LouvreError, UserError
from tests.support.mock_llm_server import COST_PER_CALL, MOCK_API_KEY, MOCK_MODEL, make_label_reply

for_each_provider = pytest.mark.parametrize("provider", ["gemini", "openai"])


def get_requested_concepts(server):
    return [call.concept for call in server.calls]


def make_fault_sequence(faults):
    """Return a fault function that injects each concept's `faults` in order, and no fault after that."""
    remaining_faults = {concept: list(names) for concept, names in faults.items()}
    return lambda call: remaining_faults[call.concept].pop(0) if remaining_faults.get(call.concept) else None


@for_each_provider
def test_label_requests_concepts_in_importance_order_and_pays_once(workspace_copy, server, provider):
    outcome = workspace_copy.label(12, **server.get_api_options(provider), max_cost=1, concurrency=1)
    concepts = workspace_copy.read().concepts.sort_values("mean_activation", ascending=False).head(12)
    assert get_requested_concepts(server) == concepts.concept.tolist()
    assert concepts.label.tolist() == [f"look {concept}" for concept in concepts.concept]
    assert set(concepts.label_source) == {f"{provider}:{MOCK_MODEL}"} and concepts.aesthetic.all()
    assert concepts.description.iloc[0] == f"They share look {get_requested_concepts(server)[0]}."
    assert outcome.details["cost"] == pytest.approx(server.bill) == pytest.approx(workspace_copy.calls().cost.sum())
    call = workspace_copy.calls().iloc[0]
    assert (call.model_version, call.input_tokens, call.output_tokens) == (f"{MOCK_MODEL}-007", 1500, 120)
    assert json.loads(call.reply) == make_label_reply(server.calls[0])
    assert workspace_copy.label(12, **server.get_api_options(provider)).details["cost"] == 0 and len(server.calls) == 12


def test_label_grid_contains_exemplars_and_prototype_if_valid(workspace_copy, server, ranked_concepts):
    table = workspace_copy._create_context().get_dictionary_store().prototypes
    table.write(
        table.read().assign(flag=lambda rows: rows.concept.map({ranked_concepts[0]: "ok", ranked_concepts[1]: "blank"}))
    )
    workspace_copy.label(9, **server.get_api_options("gemini"), yes=True, concurrency=1)
    reader, call_with_prototype, call_without_prototype = workspace_copy.read(), server.calls[0], server.calls[8]
    assert (
        "PROTOTYPE" in call_with_prototype.prompt
        and "PROTOTYPE" not in call_without_prototype.prompt + server.calls[1].prompt
    )
    assert "PROTOTYPE" in server.calls[2].prompt  # A prototype without a flag, as in format 1.
    grid, grid_without_prototype = (
        Image.open(io.BytesIO(call.image)) for call in (call_with_prototype, call_without_prototype)
    )
    assert grid.format == "JPEG" and grid.width > grid_without_prototype.width + 224

    def is_region_similar(box, image_bytes):
        colours = [
            np.asarray(image.resize((4, 4)), float) for image in (grid.crop(box), Image.open(io.BytesIO(image_bytes)))
        ]
        return np.abs(colours[0] - colours[1]).mean() < 6

    assert is_region_similar(
        (230, 0, 454, 224), reader.read_thumbnail(reader.top_images(call_with_prototype.concept).image_id.iloc[1])
    )
    assert is_region_similar(
        (grid.width - 224, 250, grid.width, 474), reader.read_prototype(call_with_prototype.concept)
    )


def test_gemini_request_contains_only_supported_options(workspace_copy, server):
    workspace_copy.label(1, **server.get_api_options("gemini"), yes=True)
    config = server.calls[0].body["generationConfig"]
    assert set(config) == {"maxOutputTokens", "responseMimeType", "responseJsonSchema", "mediaResolution"}
    assert "maxLength" not in json.dumps(config) and config["maxOutputTokens"] >= 2048


@for_each_provider
def test_label_with_each_fault_logs_its_status_and_stores_no_label(workspace_copy, server, ranked_concepts, provider):
    faults = dict(
        zip(ranked_concepts[1:9], ["blocked", "stopped", "cut", "prose", "wrong id", "500", "400", "html"], strict=True)
    )
    server.fault = lambda call: faults.get(call.concept)
    outcome = workspace_copy.label(16, **server.get_api_options(provider), yes=True)
    statuses = workspace_copy.calls().groupby("subject").status.last()
    expected = ["blocked", "blocked", "truncated", "malformed", "malformed", "failed", "failed", "failed"]
    assert [statuses[str(concept)] for concept in faults] == expected
    concepts = workspace_copy.read().concepts
    assert not concepts.label_source[list(faults)].str.startswith(provider).any()
    assert concepts.label_status[ranked_concepts[8]] == "failed"
    assert outcome.details["blocked_share"] == 2 / 16 and "blocked 2 of 16 (12.5%)" in outcome.message
    assert (
        get_requested_concepts(server).count(ranked_concepts[7]) == 1
        and get_requested_concepts(server).count(ranked_concepts[6]) == 6
    )

    assert workspace_copy.label(17, **server.get_api_options(provider), max_cost=1).details["statuses"] == {
        "failed": 3,
        "ok": 1,
    }
    server.fault, server.calls = lambda call: None, []
    workspace_copy.label(16, **server.get_api_options(provider), yes=True)
    assert sorted(get_requested_concepts(server)) == sorted(ranked_concepts[6:9])
    workspace_copy.label(16, **server.get_api_options(provider), yes=True, retry=True)
    assert sorted(get_requested_concepts(server)) == sorted(ranked_concepts[3:9])


@for_each_provider
def test_label_with_transient_faults_retries_after_server_delay(workspace_copy, server, ranked_concepts, provider):
    server.fault, server.delay = (
        make_fault_sequence(
            {ranked_concepts[1]: ["minute"], ranked_concepts[2]: ["503", "hang up"], ranked_concepts[3]: ["timeout"]}
        ),
        0.4,
    )
    server.stall_seconds = 3
    outcome = workspace_copy.label(6, **server.get_api_options(provider), yes=True, concurrency=1, timeout=1.5)
    assert outcome.details["statuses"] == {"ok": 6} and Counter(get_requested_concepts(server)) >= Counter(
        dict(zip(ranked_concepts, [1, 2, 3, 2], strict=False))
    )
    rejected_call, retry_call, *_ = (call for call in server.calls if call.concept == ranked_concepts[1])
    assert retry_call.time - rejected_call.time >= 0.4
    # A call that timed out or lost its connection may have been billed.
    assert outcome.details["cost"] >= server.bill


@for_each_provider
def test_label_at_daily_quota_saves_and_exits_3(workspace_copy, server, louvre, provider):
    server.fault = lambda call: "daily" if len(server.calls) >= 5 else None
    command = [
        "label",
        "-w",
        workspace_copy.path,
        "--top",
        20,
        *server.get_cli_flags(provider),
        "--yes",
        "--concurrency",
        1,
    ]
    exit_code, stdout, _ = louvre(*command)
    assert exit_code == 3 and "quota" in stdout and len(server.calls) == 6
    assert workspace_copy.read().concepts.label_source.str.startswith(provider).sum() == 5
    assert workspace_copy.status().get_stage_state("label") == "stale"
    server.fault = lambda call: None
    assert louvre(*command)[0] == 0 and server.bill == pytest.approx(20 * COST_PER_CALL)


@for_each_provider
@pytest.mark.parametrize("invalid_setting", ["key", "model"])
def test_label_with_invalid_key_or_model_fails_after_one_probe(
    workspace_copy, server, louvre, monkeypatch, provider, invalid_setting
):
    secret = "wrong-key-9876543210" if invalid_setting == "key" else MOCK_API_KEY
    monkeypatch.setenv(f"{provider.upper()}_API_KEY", f"{secret}\n")
    model_flags = ["--model", "other"] if invalid_setting == "model" else []
    exit_code, stdout, stderr = louvre(
        "label", "-w", workspace_copy.path, *server.get_cli_flags(provider), *model_flags, "--yes"
    )
    assert exit_code == 2 and "refused the request" in stderr.splitlines()[-1] and len(server.calls) == 1
    assert secret not in stdout + stderr and workspace_copy.status().get_stage_state("label") == "done"
    assert not [
        path for path in workspace_copy.path.rglob("*") if path.is_file() and secret.encode() in path.read_bytes()
    ]


def test_label_with_unreachable_server_costs_nothing(workspace_copy, server):
    with socket.socket() as unlistening_socket:
        unlistening_socket.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unlistening_socket.getsockname()[1]}"
        with pytest.raises(LouvreError, match="does not answer"):
            workspace_copy.label(provider="openai", model=MOCK_MODEL, base_url=url, yes=True)
    assert workspace_copy.calls().cost.sum() == 0


@for_each_provider
@pytest.mark.parametrize("fault", [None, "no usage"])
def test_label_with_high_concurrency_respects_max_cost(workspace_copy, server, provider, fault):
    server.latency, server.fault = 0.05, lambda call: fault
    outcome = workspace_copy.label("all", **server.get_api_options(provider), max_cost=0.02, concurrency=32)
    assert outcome.state == "stopped" and server.bill <= outcome.details["cost"] + 1e-12 <= 0.02
    assert len(server.calls) == outcome.details["labelled"] >= (3 if fault else 18)


def test_label_with_overbilling_server_respects_max_cost(workspace_copy, server, monkeypatch):
    monkeypatch.setattr("tests.support.mock_llm_server.REPLY_TOKEN_COUNTS", (40_000, 100, 0))
    server.latency = 0.05
    outcome = workspace_copy.label("all", **server.get_api_options("openai"), max_cost=0.1, concurrency=32)
    assert 0.05 < outcome.details["cost"] <= 0.1


def test_label_calls_in_flight_equal_concurrency(workspace_copy, server, ranked_concepts):
    barrier = threading.Barrier(3, timeout=60)  # After the probe, replies block until three calls are waiting.
    server.answer = lambda call: (call.concept == ranked_concepts[0] or barrier.wait(), make_label_reply(call))[1]
    server.latency = 0.1
    workspace_copy.label(13, **server.get_api_options("openai"), yes=True, concurrency=3)
    assert not barrier.broken and server.max_in_flight <= 3 and len(server.calls) == 13


def test_label_respects_requests_per_minute(workspace_copy, server):
    workspace_copy.label(1, **server.get_api_options("openai"), yes=True)
    start_time = time.monotonic()
    workspace_copy.label(7, **server.get_api_options("openai"), yes=True, requests_per_minute=150)
    assert server.calls[-1].time - start_time >= 5 * 0.4


@pytest.mark.parametrize(("user_input", "expected_code", "call_count"), [("", 2, 0), ("n\n", 2, 0), ("Y\n", 0, 3)])
def test_label_without_max_cost_asks_for_confirmation(
    workspace_copy, server, louvre, monkeypatch, user_input, expected_code, call_count
):
    monkeypatch.setattr("sys.stdin", io.StringIO(user_input))
    exit_code, _, stderr = louvre("label", "-w", workspace_copy.path, "--top", 3, *server.get_cli_flags("gemini"))
    assert (exit_code, len(server.calls)) == (expected_code, call_count) and "3 requests" in stderr and "$" in stderr


def test_label_dry_run_without_key_sends_nothing_and_estimates_cost(workspace_copy, server, louvre, monkeypatch):
    with monkeypatch.context() as patch:
        patch.delenv("GEMINI_API_KEY")
        exit_code, stdout, _ = louvre(
            "label", "-w", workspace_copy.path, "--top", 20, *server.get_cli_flags("gemini"), "--dry-run", "--json"
        )
    estimate = json.loads(stdout)["details"]
    assert (exit_code, estimate["requests"], server.calls) == (0, 20, []) and workspace_copy.status().get_stage_state(
        "label"
    ) == "done"
    previews = [Image.open(path).tobytes() for path in estimate["grids"]]
    workspace_copy.label(20, **server.get_api_options("gemini"), yes=True, concurrency=1)
    assert previews == [Image.open(io.BytesIO(call.image)).tobytes() for call in server.calls[:4]]
    assert estimate["cost"] == pytest.approx(server.bill, rel=0.2) and estimate["most"] > server.bill


def test_label_with_unknown_price_raises(workspace_copy, server):
    with pytest.raises(UserError, match="--price IN,OUT"):
        workspace_copy.label(provider="gemini", model="gemini-99", dry_run=True)


def test_run_with_api_key_in_environment_stays_local(workspace_copy, server, labellers, monkeypatch):
    monkeypatch.setenv("GOOGLE_GEMINI_BASE_URL", server.url)
    workspace_copy.run(top=10, yes=True)
    assert len(labellers[0].received_evidence) == 2 and not server.calls


def test_run_with_new_images_marks_labels_stale_without_requests(workspace_copy, server, tmp_path):
    options = server.get_api_options("gemini") | {"yes": True}
    workspace_copy.label("all", **options)
    old_reader, call_count = workspace_copy.read(), len(server.calls)
    old_exemplars = {
        concept: set(old_reader.top_images(concept).image_id) for concept in get_requested_concepts(server)
    }
    (tmp_path / "more").mkdir()
    for path in sorted(build_sample(tmp_path / "sample", per_style=2).glob("*/*"))[:2]:
        Image.open(path).rotate(90).save(tmp_path / "more" / f"{path.stem}.png")
    Workspace(workspace_copy.path, label=server.get_api_options("gemini")).run(tmp_path / "more", top=8, yes=True)
    new_reader = workspace_copy.read()
    changed_concepts = {
        concept
        for concept, exemplar_ids in old_exemplars.items()
        if set(new_reader.top_images(concept).image_id) != exemplar_ids
    }
    assert changed_concepts and changed_concepts != set(old_exemplars) and len(server.calls) == call_count
    assert set(new_reader.concepts.concept[new_reader.concepts.stale]) == changed_concepts
    workspace_copy.label(stale=True, **options)
    assert (
        sorted(get_requested_concepts(server)[call_count:]) == sorted(changed_concepts)
        and not workspace_copy.read().concepts.stale.any()
    )


def test_redo_after_interruption_resumes_and_next_redo_restarts(workspace_copy, server):
    options = server.get_api_options("gemini") | {"yes": True, "concurrency": 1}
    workspace_copy.label(10, **options)
    server.fault = lambda call: "daily" if len(server.calls) == 14 else None
    assert workspace_copy.label(10, redo=True, **options).state == "stopped"
    workspace_copy.label(10, redo=True, **options)
    assert server.bill == pytest.approx(20 * COST_PER_CALL)
    workspace_copy.label(10, redo=True, **options)
    assert server.bill == pytest.approx(30 * COST_PER_CALL)


def test_local_redo_keeps_paid_labels_unless_provider_is_explicit(workspace_copy, server, labellers):
    workspace_copy.label(3, **server.get_api_options("gemini"), yes=True)
    assert workspace_copy.label(8, redo=True).details["labelled"] == 5
    assert workspace_copy.label(8, redo=True, provider="local").details["labelled"] == 8


def test_custom_prompt_replaces_default_and_counts_as_new_labeller(workspace_copy, server, tmp_path):
    options = server.get_api_options("openai") | {"yes": True}
    workspace_copy.label(2, **options)
    (tmp_path / "p.txt").write_text("Nommez le {style} commun.", encoding="utf-8-sig")
    for _ in range(2):
        workspace_copy.label(2, prompt=tmp_path / "p.txt", **options)
    assert len(server.calls) == 4 and "art historian" in server.calls[0].prompt
    assert "\n\nNommez le {style} commun.\n" in server.calls[3].prompt and "art historian" not in server.calls[3].prompt


@pytest.mark.parametrize(
    ("reply", "name"),
    [
        ("```json\n{}\n```", "Soft glow"),
        ("<think>Is it {{this}}?</think>{}", "Soft glow"),
        ({"name": "Unclear."}, "unclear"),
        ({"kind": "unclear", "name": ""}, "unclear"),
        ({"category": "LIGHT", "name": " Soft\n glow"}, "Soft glow"),
        ({"category": "weather"}, None),
        ({"name": "word " * 20}, None),
        ({"name": "bell\x07"}, None),
        ({"name": None}, None),
        ({"name": "Prototype"}, None),
    ],
)
def test_label_reply_is_validated_against_schema(workspace_copy, server, reply, name):
    def build_reply(call):
        label = make_label_reply(call) | {"name": "Soft glow"}
        return reply.format(json.dumps(label)) if isinstance(reply, str) else label | reply

    server.answer = build_reply
    workspace_copy.label(1, **server.get_api_options("openai"), yes=True)
    entries = workspace_copy._create_context().get_dictionary_store().label_store.get_latest_entries()
    assert [entry.label.name for entry in entries if entry.source.startswith("openai")] == ([name] if name else [])


def test_label_with_consecutive_unusable_replies_stops(workspace_copy, server, monkeypatch):
    monkeypatch.setattr("interp.llm.request_runner._MAX_CONSECUTIVE_FAILURES", 5)
    server.fault = lambda call: "prose"
    outcome = workspace_copy.label("all", **server.get_api_options("openai"), yes=True, concurrency=1)
    assert outcome.state == "stopped" and "5 unusable replies in a row" in outcome.message and len(server.calls) <= 7


def test_run_dry_run_on_new_workspace_estimates_cost_and_creates_nothing(sample_directory, tmp_path, louvre):
    exit_code, stdout, _ = louvre(
        "run", sample_directory, "-w", tmp_path / "w", "--preset", "paper", "--top", "all", "--dry-run", "--json"
    )
    labels, taxonomy = (stage["details"] for stage in json.loads(stdout)["stages"])
    assert exit_code == 0 and not (tmp_path / "w").exists()
    assert labels["requests"] == 20_480 and 12 < labels["cost"] < 20 and 0 < taxonomy["cost"] < labels["cost"]


def test_run_max_cost_applies_across_stages(workspace_copy, server, louvre):
    (workspace_copy.path / "louvre.toml").write_text(f'[taxonomy]\nprovider = "gemini"\nbase_url = "{server.url}"')
    command = ["run", "-w", workspace_copy.path, "--top", 8, *server.get_cli_flags("gemini"), "--json"]
    labels, taxonomy = (stage["details"] for stage in json.loads(louvre(*command, "--dry-run")[1])["stages"])
    assert labels["requests"] == 8 and taxonomy["requests"] and not server.calls
    server.fault = lambda call: "no usage"  # Each call then costs its full reservation.
    for fraction, states in ((0.55, ["stopped", "skipped"]), (0.51, ["done", "stopped"])):
        max_cost, previous_cost = fraction * labels["most"], workspace_copy.calls().cost.sum()
        exit_code, stdout, _ = louvre(*command, "--max-cost", max_cost)
        assert workspace_copy.calls().cost.sum() - previous_cost <= max_cost
        assert exit_code == 3 and [stage["state"] for stage in json.loads(stdout)["stages"][-2:]] == states
    assert sum(call.concept is not None for call in server.calls) == 8


def test_label_weak_sends_rejected_name_and_replaces_label(workspace_copy, server, ranked_concepts):
    options = server.get_api_options("openai") | {"yes": True}
    workspace_copy.label(4, **options)
    workspace_copy.edit(ranked_concepts[1], verified=True)
    scores = [
        Score(concept, f"look {concept}", "local:x", 0.9 if concept == ranked_concepts[2] else 0.5, 0.5)
        for concept in ranked_concepts[:3]
    ]
    ScoreStore(workspace_copy._create_context().get_dictionary_store()).add_scores(scores)
    server.answer = lambda call: make_label_reply(call) | {"name": "better"}
    for _ in range(2):
        workspace_copy.label(weak=True, **options)
    assert (
        get_requested_concepts(server)[4:] == ranked_concepts[:1]
        and f'["look {ranked_concepts[0]}"]' in server.calls[4].prompt
    )
    new_label = workspace_copy.read().concepts.loc[ranked_concepts[0]]
    assert new_label.label == "better" and not new_label.weak


def test_label_like_group_requests_only_its_style_concepts(workspace_copy, server, louvre):
    profiles = workspace_copy.read().profiles.query("style_weight > 0 and cohort.isna()")
    group = profiles.group.iloc[0]
    assert louvre("label", "-w", workspace_copy.path, "--like", group, *server.get_cli_flags("openai"), "--yes")[0] == 0
    assert (
        set(get_requested_concepts(server)) == set(workspace_copy.style_profile(group).weights)
        and len(server.calls) < 16
    )
