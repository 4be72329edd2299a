"""Reading API keys from the environment, and redacting them from stored or displayed text."""

import os

from sae.errors import UserError

_MIN_REDACTED_KEY_LENGTH = 8  # Local servers accept placeholders such as "none", which occur in ordinary text.


def read_api_key(*variables: str) -> str | None:
    """Return the value of the first of the environment `variables` that is set, or None."""
    for variable in variables:
        if key := os.environ.get(variable, "").strip():
            if not (key.isascii() and key.isprintable()):
                raise UserError(f"{variable} contains a non-ASCII or control character. Copy the key again.")
            return key
    return None


def redact_key(text: str, key: str) -> str:
    """Return `text` with `key` replaced by "[key]". Servers echo invalid keys, and proxies echo whole requests."""
    return text.replace(key, "[key]") if len(key) >= _MIN_REDACTED_KEY_LENGTH else text
