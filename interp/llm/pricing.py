"""Token prices of hosted models, and token count estimates for requests."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from interp.llm.types import ChatRequest
from interp.settings import HostedSettings, ModelSettings
from sae.errors import UserError


class _ListPrice(NamedTuple):
    input: float
    output: float
    thinking: int = 0
    """The expected number of thinking tokens at the model's default thinking level."""


PRICE_LIST_DATE = "2027-01-02"
_LIST_PRICES = {
    "gemini-3.5-flash-lite": _ListPrice(0.30, 2.50),
    "gemini-3.1-flash-lite": _ListPrice(0.25, 1.50),
    "gemini-3.8-flash": _ListPrice(1.50, 7.50, 1000),
    "gemini-4-hydrogen": _ListPrice(1.50, 7.50, 1000),
    "gemini-helium": _ListPrice(1.50, 7.50, 1000),
    "gemini-2.5-flash": _ListPrice(0.30, 2.50),  # Retired: requests go to 3.5 Flash-Lite, at its price.
}
# A loopback server is usually free, but may be a proxy for a paid one.
_ASSUMED_LOCAL_PRICE = (1.50, 7.50)
_TOKENS_PER_IMAGE = 1120
_BYTES_PER_TOKEN = 4
_THINKING_HEADROOM = 4
_ASSUMED_THINKING_TOKENS = 1000
_THINKING_MODEL_PATTERN = re.compile(
    r"(^|/)(o\d|gpt-([5-9]|oss)|gemini|grok)|think|reason|qwq|qwen3|-r1", re.IGNORECASE
)
_SELF_HOSTED_CONTEXT_TOKENS = 4096  # Ollama's default. It truncates a longer prompt without an error.
_REPLY_CONTEXT_TOKENS = 1400
_MIN_BYTES_PER_TOKEN = 3

type TokenCounts = tuple[int, int]
"""Input and output token counts."""


@dataclass(frozen=True)
class TokenPrices:
    """`input` and `output` prices in US dollars per million tokens. `origin` describes where they come from."""

    input: float
    output: float
    thinking: int
    origin: str
    max_tokens: int
    mean_usage: Mapping[bool, TokenCounts] = field(default_factory=dict)
    """The mean billed token counts of the job's logged calls, keyed by whether they had an image."""
    peak_usage: dict[bool, TokenCounts] = field(default_factory=dict)
    """The highest billed token counts of the model's calls in any job, with the same keys."""

    def record_usage(self, input_tokens: int, output_tokens: int, *, has_image: bool) -> None:
        """Raise `peak_usage` to the billed `input_tokens` and `output_tokens`."""
        peak_input, peak_output = self.peak_usage.get(has_image, (0, 0))
        self.peak_usage[has_image] = max(peak_input, input_tokens), max(peak_output, output_tokens)

    def compute_cost(self, input_tokens: int, output_tokens: int, *, batch: bool = False) -> float:
        """Return the cost in US dollars. A `batch` request costs half."""
        return (input_tokens * self.input + output_tokens * self.output) / (2e6 if batch else 1e6)

    def get_output_token_limit(self, request: ChatRequest[Any]) -> int:
        """Return the maximum number of output tokens for `request`, including thinking."""
        return max(self.max_tokens, 2 * request.expected_tokens) + _THINKING_HEADROOM * self.thinking

    def estimate_tokens(self, request: ChatRequest[Any]) -> TokenCounts:
        """Return the expected token counts of `request`, corrected by the logged usage."""
        if request.image and True in self.mean_usage:  # One job's image requests are all of about the same size.
            return self.mean_usage[True]
        image_tokens = _TOKENS_PER_IMAGE if request.image else 0
        input_tokens = len(request.prompt.encode()) // _BYTES_PER_TOKEN + image_tokens
        input_excess, output_excess = self._compute_excess_tokens(request)
        peak_input, peak_output = self.peak_usage.get(bool(request.image), (0, 0))
        return (
            peak_input if input_excess else input_tokens,
            peak_output if output_excess else request.expected_tokens + self.thinking,
        )

    def get_max_tokens(self, request: ChatRequest[Any]) -> TokenCounts:
        """Return upper bounds on the token counts of `request`.

        If the server has billed more than the nominal bounds, twice the excess is added because it may do so again.
        """
        input_tokens, output_tokens = self._get_nominal_max_tokens(request)
        input_excess, output_excess = self._compute_excess_tokens(request)
        return input_tokens + 2 * input_excess, output_tokens + 2 * output_excess

    def _get_nominal_max_tokens(self, request: ChatRequest[Any]) -> TokenCounts:
        """Return one input token per prompt byte plus twice the usual count for an image, and the output limit."""
        image_tokens = 2 * _TOKENS_PER_IMAGE if request.image else 0
        return len(request.prompt.encode()) + image_tokens, self.get_output_token_limit(request)

    def _compute_excess_tokens(self, request: ChatRequest[Any]) -> TokenCounts:
        input_tokens, output_tokens = self._get_nominal_max_tokens(request)
        peak_input, peak_output = self.peak_usage.get(bool(request.image), (0, 0))
        return max(peak_input - input_tokens, 0), max(peak_output - output_tokens, 0)


def _is_loopback(model: ModelSettings) -> bool:
    url_variable = "OPENAI_BASE_URL" if model.provider == "openai" else "GOOGLE_GEMINI_BASE_URL"
    return urlsplit(model.base_url or os.environ.get(url_variable, "")).hostname in ("127.0.0.1", "localhost", "::1")


def is_self_hosted(model: ModelSettings) -> bool:
    """Return whether `model` is on an OpenAI-compatible server that is free, or at a loopback address and unpriced."""
    if model.provider != "openai":
        return False
    return not any(model.price) if model.price else _is_loopback(model) and model.model not in _LIST_PRICES


def get_max_prompt_bytes(model: ModelSettings, hosted_settings: HostedSettings) -> int | None:
    """Return the size of the longest text prompt that fits the context of `model`, or None if there is no limit."""
    context_tokens = hosted_settings.context_tokens or (_SELF_HOSTED_CONTEXT_TOKENS if is_self_hosted(model) else None)
    return context_tokens and (context_tokens - _REPLY_CONTEXT_TOKENS) * _MIN_BYTES_PER_TOKEN


def resolve_prices(model: ModelSettings, max_tokens: int) -> TokenPrices:
    """Return the prices of `model`: the user's, the list price, or an assumed price for a loopback server.

    Raise `UserError` if none applies.
    """
    list_price = _LIST_PRICES.get(model.model.removeprefix("models/"))
    may_think = model.provider == "gemini" or (
        _THINKING_MODEL_PATTERN.search(model.model) and not is_self_hosted(model)
    )
    thinking_tokens = list_price.thinking if list_price else _ASSUMED_THINKING_TOKENS if may_think else 0
    if model.price:
        return TokenPrices(*model.price, thinking_tokens, "as you gave it", max_tokens)
    if list_price:
        return TokenPrices(*list_price, f"as listed on {PRICE_LIST_DATE}; --price changes it", max_tokens)
    if _is_loopback(model):
        origin = "assumed; give --price 0,0 if this server is free"
        return TokenPrices(*_ASSUMED_LOCAL_PRICE, thinking_tokens, origin, max_tokens)
    raise UserError(
        f"The price of {model.model} is not known, so no limit can apply. Give --price IN,OUT in dollars for a "
        "million tokens, or 0,0 for a server of your own."
    )
