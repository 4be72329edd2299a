"""The sparse steps against dense autograd."""

import pytest
import torch
from torch.nn.functional import normalize

from sae.training import cpu_step
from sae.training.recipe import Recipe
from sae.training.state import BETA1, Standardiser, TrainerState, Weights
from sae.training.trainer import make_step

DIM, CONCEPTS, K, REANIMATION = 24, 200, 4, 0.3
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(params=["cpu", "cpu in small tiles", pytest.param("cuda", marks=needs_cuda)])
def device(request, monkeypatch):
    if request.param == "cpu in small tiles":
        monkeypatch.setattr(cpu_step, "TILE_SIZE", 1500)
        monkeypatch.setattr(cpu_step, "CHUNK_SIZE", 37 * DIM)
    return request.param.split()[0]


def compute_dense_loss(weights, inputs, k):
    """Return Equation 1 and the step metrics, computed densely."""
    preactivations = inputs @ weights.encoder.T + weights.encoder_bias
    top_indices = preactivations.flatten().topk(k * len(inputs)).indices
    codes = preactivations.relu() * torch.zeros(preactivations.numel()).index_fill(0, top_indices, 1).view_as(
        preactivations
    )
    mse = (codes @ normalize(weights.decoder) + weights.decoder_bias - inputs).square().mean()
    is_dead = (codes == 0).all(0)
    metrics = [mse.item(), is_dead.float().mean().item(), codes[codes > 0].min().item() if codes.any() else 0]
    return mse - REANIMATION * (preactivations * is_dead).mean(), metrics


def make_problem(case="plain"):
    torch.manual_seed(0)
    inputs = torch.randn({"short batch": 3, "one row": 1, "a concept in every row": 333}.get(case, 64), DIM) + 0.3
    encoder, decoder = torch.randn(CONCEPTS, DIM) / 5, normalize(torch.randn(CONCEPTS, DIM))
    bias = torch.randn(CONCEPTS) / 10
    if case == "one row takes the budget":
        inputs = inputs[:24]
        inputs[5] *= 100
    if case == "dead concepts":
        bias[::2] = -50
    if case == "a concept in every row":
        bias[[7, 8, -1]] = 9
    if case in ("too few positive", "none positive"):
        bias -= 3.5 if case == "too few positive" else 50
    return Weights(encoder, bias, decoder, torch.randn(DIM) / 10), inputs


def make_state_and_step(weights, device, k=K, dtype=torch.float32):
    recipe = Recipe(concepts=CONCEPTS, k=k, steps=10, warmup=3, learning_rate=0.01, reanimation=REANIMATION)
    identity = Standardiser(torch.zeros(DIM, device=device), torch.ones((), device=device))
    state = TrainerState.from_weights(
        identity, Weights(*(weight.to(device, copy=True) for weight in weights)), recipe.steps
    )
    return state, recipe, make_step(state, recipe, dtype)


@pytest.mark.parametrize("k", [K, 50, CONCEPTS])
@pytest.mark.parametrize(
    "case",
    [
        "plain",
        "short batch",
        "one row",
        "one row takes the budget",
        "a concept in every row",
        "dead concepts",
        "too few positive",
        "none positive",
    ],
)
def test_step_loss_and_gradients_match_dense_autograd(case, k, device):
    weights, inputs = make_problem(case)
    state, _, step = make_state_and_step(weights, device, k)
    metrics = step(inputs.to(device))
    loss, expected = compute_dense_loss(Weights(*(weight.requires_grad_() for weight in weights)), inputs, k)
    assert metrics.tolist() == pytest.approx(expected, rel=1e-4, abs=1e-6)
    for first_moment, gradient in zip(state.first, torch.autograd.grad(loss, weights), strict=True):
        torch.testing.assert_close(
            first_moment.cpu() / (1 - BETA1), gradient, rtol=1e-4, atol=1e-5 * gradient.abs().max()
        )


def test_step_sequence_matches_torch_adam(device, steps=10):
    weights, _ = make_problem("dead concepts")
    state, recipe, step = make_state_and_step(weights, device)
    optimiser = torch.optim.Adam([{"params": weight.requires_grad_()} for weight in weights])
    for state.completed_steps in range(steps):
        inputs = torch.randn(64, DIM) + 0.3
        step(inputs.to(device))
        optimiser.zero_grad()
        compute_dense_loss(weights, inputs, K)[0].backward()
        for group, rate_factor in zip(optimiser.param_groups, (recipe.encoder_rate, 1, 1, 1), strict=True):
            group["lr"] = rate_factor * recipe.get_learning_rate(state.completed_steps)
        optimiser.step()
        weights.decoder.data = normalize(weights.decoder.data)
    for actual, expected in zip(state.weights, weights, strict=True):
        torch.testing.assert_close(actual.cpu(), expected.data, rtol=1e-4, atol=1e-4)


def test_step_in_bfloat16_approximates_float32_gradients(device):
    weights, inputs = make_problem("a concept in every row")
    results = []
    for dtype in (torch.float32, torch.bfloat16):
        state, _, step = make_state_and_step(weights, device, dtype=dtype)
        step(inputs.to(device))
        results.append(state.first)
    for float32_gradient, bfloat16_gradient in zip(*results, strict=True):
        assert (float32_gradient - bfloat16_gradient).norm() < 0.03 * float32_gradient.norm()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("tile_size", "threshold_estimate"), [(64, 0), (1500, 0), (10**6, 0), (1500, 5.5), (1500, 7), (1500, 99)]
)
def test_batch_top_k_with_ties_selects_exact_count_and_lower_concepts(
    tile_size, threshold_estimate, dtype, monkeypatch
):
    monkeypatch.setattr(cpu_step, "TILE_SIZE", tile_size)
    torch.manual_seed(0)
    inputs, encoder = torch.randint(-1, 2, (64, DIM)).float(), torch.randint(-1, 2, (CONCEPTS, DIM)).float()
    codes = cpu_step.select_batch_top_k(inputs.to(dtype), encoder, torch.zeros(CONCEPTS), K, threshold_estimate)
    preactivations = (encoder @ inputs.T).flatten()
    expected = preactivations.argsort(descending=True, stable=True)[: K * 64].sort().values
    assert (preactivations >= preactivations[expected].min()).sum() > K * 64
    assert torch.equal(codes.concepts * 64 + codes.rows, expected)
    assert torch.equal(codes.values.float(), preactivations[expected])


@needs_cuda
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("count", [1, 300, 20_000, 200_000])
@pytest.mark.parametrize("has_ties", [False, True])
def test_gpu_top_k_matches_sort(has_ties, count, dtype, device="cuda"):
    from sae.ops.cuda_topk import select_top_indices

    torch.manual_seed(0)
    values = torch.randn(77, 3200, device=device).to(dtype)
    values[3] += 2
    values = values.round() if has_ties else values
    indices = select_top_indices(values, count)
    assert len(indices) == count and (indices.diff() > 0).all()
    assert torch.equal(values.take(indices).relu().sort().values, values.flatten().relu().sort().values[-count:])


@needs_cuda
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_gpu_step_does_not_synchronise():
    weights, inputs = make_problem()
    _, _, step = make_state_and_step(weights, "cuda")
    step(inputs := inputs.cuda())
    torch.cuda.set_sync_debug_mode("error")
    try:
        step(inputs)
    finally:
        torch.cuda.set_sync_debug_mode("default")
