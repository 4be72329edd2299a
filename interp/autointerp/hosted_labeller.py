"""The labeller for Gemini and OpenAI-compatible servers: one grid per concept, and a schema-validated reply."""

import json
from collections.abc import Callable, Iterable, Iterator
from importlib.resources import files
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from PIL import Image
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from interp.autointerp.grids import encode_jpeg, render_evidence_grid
from interp.autointerp.labeller import Evidence
from interp.autointerp.lexicon import CATEGORY_NAMES
from interp.llm.request_runner import RequestRunner
from interp.llm.types import ChatRequest, RequestImage
from interp.workspace.atomic_files import hash_values
from interp.workspace.labels import UNCLEAR, Label
from sae.errors import UserError

LoadEvidence = Callable[[str], Evidence]
_MAX_PROMPT_LENGTH = 20_000
_MAX_NAME_LENGTH, _MAX_DESCRIPTION_LENGTH = 60, 500
_SingleLine = Annotated[str, BeforeValidator(lambda text: " ".join(text.split()) if isinstance(text, str) else text)]
_LOWERCASE_VALIDATOR = BeforeValidator(lambda text: text.strip().lower() if isinstance(text, str) else text)
_Category = Literal[(*CATEGORY_NAMES, UNCLEAR)]  # type: ignore[valid-type]


def _remove_titles(schema: dict[str, Any]) -> None:
    for subschema in (schema, *schema["properties"].values()):
        subschema.pop("title", None)


# The fields and descriptions are part of every request key: a change makes users pay for their labels again.
class Naming(BaseModel):
    model_config = ConfigDict(json_schema_extra=_remove_titles)

    concept_id: int = Field(description="The concept id, repeated.")
    name: _SingleLine = Field(description='One to four words, or "unclear".')
    description: _SingleLine = Field(description="One sentence on what the images share.")
    category: Annotated[_Category, _LOWERCASE_VALIDATOR]
    kind: Annotated[Literal["aesthetic", "subject", "unclear"], _LOWERCASE_VALIDATOR] = Field(
        description="Whether it is about how the images look or what they depict."
    )

    @property
    def is_unclear(self) -> bool:
        return UNCLEAR in (self.name.lower().rstrip("."), self.kind)

    @model_validator(mode="after")
    def _validate_name(self) -> Self:
        # Checked here rather than in the schema, because Gemini does not support string length limits.
        if not self.is_unclear and not (0 < len(self.name) <= _MAX_NAME_LENGTH and self.name.isprintable()):
            raise ValueError(f"a name has 1 to {_MAX_NAME_LENGTH} printable characters")
        if self.name.lower() == "prototype":
            raise ValueError("the name is the grid's caption")
        return self

    def to_label(self) -> Label:
        if self.is_unclear:
            return Label.create_unclear(self.concept_id, confidence=None)
        category = None if self.category == UNCLEAR else self.category
        description = self.description[:_MAX_DESCRIPTION_LENGTH] or None
        return Label(self.concept_id, self.name, category, None, self.kind == "aesthetic", (), None, description)


def load_instructions(path: str | Path | None) -> str:
    """Return the labelling instructions in the file `path`, or the built-in ones if `path` is None."""
    if path is None:
        return files(__package__).joinpath("prompt.txt").read_text(encoding="utf-8").strip()
    try:
        with Path(path).open(encoding="utf-8-sig") as file:
            text = file.read(_MAX_PROMPT_LENGTH + 1)
    except (OSError, UnicodeError) as error:
        raise UserError(f"Cannot read the prompt {path} as UTF-8 text: {error}.") from error
    if not text.strip() or len(text) > _MAX_PROMPT_LENGTH:
        raise UserError(f"The prompt {path} must have 1 to {_MAX_PROMPT_LENGTH:,} characters.")
    return text.strip()


class HostedLabeller:
    """Labels concepts with a hosted model.

    `load_evidence` reloads evidence from its key, so that queued requests hold no images in memory.
    """

    def __init__(
        self, runner: RequestRunner, instructions: str, load_evidence: LoadEvidence, *, batch: bool, wait: bool
    ) -> None:
        self.source = runner.source
        self._runner, self._instructions, self._load_evidence = runner, instructions, load_evidence
        self._batch, self._wait = batch, wait

    def build_requests(self, evidence: Iterable[Evidence]) -> Iterator[ChatRequest[Naming]]:
        return (
            build_label_request(self._instructions, concept_evidence, self._load_evidence)
            for concept_evidence in evidence
        )

    def label(self, evidence: Iterable[Evidence]) -> Iterator[Label]:
        for chat_result in self._runner.run_requests(self.build_requests(evidence), batch=self._batch, wait=self._wait):
            if chat_result.value:
                yield chat_result.value.to_label()


def build_label_request(instructions: str, evidence: Evidence, load_evidence: LoadEvidence) -> ChatRequest[Naming]:
    """Return the request that asks a hosted model to label `evidence`, following `instructions`."""
    concept, evidence_key = evidence.concept, evidence.key

    def render_grid() -> bytes:
        reloaded_evidence = load_evidence(evidence_key)
        return encode_jpeg(render_evidence_grid(list(reloaded_evidence.exemplars), reloaded_evidence.prototype))

    def validate_concept_id(reply: Naming) -> None:
        if reply.concept_id != concept:
            raise ValueError(f"the reply is about concept {reply.concept_id}")

    lines = [f"Concept id: {concept}", instructions]
    lines.append(f"The picture is a grid of {len(evidence.exemplars)} images, the strongest at the top left.")
    if evidence.prototype:
        lines.append(
            "The panel marked PROTOTYPE is not one of them. It is a plain white sphere that was changed along this "
            "concept, so its surface may show the look without any subject. Where they disagree, trust the images."
        )
    if evidence.rejected:
        lines.append(f"These names did not hold on other images, so find another: {json.dumps(evidence.rejected)}")
    lines.append("Categories: " + "; ".join(f"{category_id} ({name})" for category_id, name in CATEGORY_NAMES.items()))
    grid = RequestImage(hash_values(evidence_key), render_grid)
    return ChatRequest(
        str(concept), "\n\n".join(lines), Naming, grid, validate_concept_id, expected_tokens=80, note=evidence_key
    )


def build_placeholder_request(instructions: str) -> ChatRequest[Naming]:
    """Return a request as long as a real one, for a cost estimate before exemplars exist."""
    blank_image = Image.new("RGB", (1, 1))
    evidence = Evidence(0, [blank_image], blank_image)
    return build_label_request(instructions, evidence, lambda _: evidence)
