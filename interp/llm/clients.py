"""Client construction. Each SDK takes a second to import, so only the selected provider's is imported."""

from typing import Any

from interp.settings import HostedSettings, ModelSettings


def create_client(model: ModelSettings, hosted_settings: HostedSettings) -> Any:
    """Return the client for `model`, without sending a request. Raise `UserError` if the API key is missing."""
    if model.provider == "gemini":
        from interp.llm.gemini import GeminiClient

        return GeminiClient(model, hosted_settings)
    from interp.llm.openai import OpenAIClient

    return OpenAIClient(model, hosted_settings)
