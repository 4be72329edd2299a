"""Run each page's `louvre` commands and Python blocks in order, in a temporary directory.

No command is skipped. Each must parse as written, and then runs with the changes of `build_arguments`. Add a new input
file to example_files.py, and a new model to mock_models.py.
"""

import ast
import io
import re
import sys
from itertools import groupby
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import typer

from interp import Workspace
from tests.docs.example_files import ExampleFiles, build_example_collection
from tests.docs.manual import PAGES, REFERENCE_DIRECTORY, CodeBlock, ShellCommand, find_command, split_commands
from tests.docs.mock_models import CONCEPT_COUNT, fill_hub_cache, patch_models, restrict_network, reuse_faiss_worker
from tests.docs.python_blocks import check_calls, find_free_names
from tests.support.mock_llm_server import MOCK_MODEL

DEFAULT_WORKSPACE = "louvre-workspace"
SIZE_LIMIT_FLAGS = {
    **dict.fromkeys(["run", "demo", "render", "label", "score"], "--top 4"),
    "sweep": f"--set concepts={CONCEPT_COUNT} --set steps=5",
    "generate": "--limit 6",
    "monitor": "--limit 6 --steps 1 --batch-size 6",
    "finetune": "--steps 1 --limit 5 --sample-steps 1",
    "evaluate": "--works 10 --size 64 --n-artists 2 --n-content 1 --skip vgg,lpips,clip,judge",
    "stylize": "--size 64",
    "strengths": "--size 64",
}
"""Appended to each command. The last occurrence of a flag takes precedence."""
HARDWARE_FLAG_ARITY = {"--ray": 0, "--ray-address": 1, "--device": 1}
"""Flags that are removed, with the number of values that each takes."""
USER_DEFINED_NAMES = {"batches", "pipeline", "train_on", "your_loss", "pixels", "background", "exemplars"}
"""A Python block that uses one of these is a fragment, and is only checked statically."""
EXPENSIVE_CODE_PATTERN = re.compile(r"\bray=|KandinskyDecoder\(|search_concepts\(|sae\.training\.trainer")
"""Matches blocks that need a cluster, a model outside the `local` preset or a million rows. They are not run."""


def iterate_examples(page):
    for block in page.blocks:
        if block.language == "python":
            yield block
        yield from (command for command in block.parse_commands() if command.words[0] == "louvre")


def collect_scenarios(page):
    """Yield pytest parameters for each sequence of examples in `page` that shares a directory.

    The second-level sections of a reference page are independent. Any other page is one sequence.
    """
    is_reference = page.path.parent == REFERENCE_DIRECTORY
    for topic, steps in groupby(
        iterate_examples(page), lambda example: page.get_topic(example.line) if is_reference else ""
    ):
        yield pytest.param(page, list(steps), id=f"{page}: {topic}" if topic else str(page))


def parse_command(words):
    """Return the command name and parameters of `words`. Raise if the command line would reject them."""
    name, command, remaining_words = find_command(words[1:])
    if hasattr(command, "commands") and remaining_words not in (["--help"], ["--version"]):
        raise typer.BadParameter(f"{remaining_words[:1]} is not a command of louvre {name}")
    if "--help" in remaining_words or "--version" in remaining_words:
        return "", {}
    return name, command.make_context(name, remaining_words).params


def build_arguments(command, name, parameters, server):
    """Return the arguments of `command` with globs expanded, ID replaced, hardware flags removed and sizes limited."""
    words, original_words = [], iter(command.words[1:])
    for word in original_words:
        if word in HARDWARE_FLAG_ARITY:
            for _ in range(HARDWARE_FLAG_ARITY[word]):
                next(original_words)
        elif word == "ID":
            dictionaries = Workspace(parameters["workspace_path"]).dictionaries()
            words.append(min(dictionaries, key=lambda dictionary: dictionary["current"])["id"])
        elif "*" in word and not re.search(f"['\"]{re.escape(word)}", command.text):
            words += sorted(map(str, Path().glob(word)))
        else:
            assert not re.search(r"(^|=)(/|~|\.\.)", word), f"Give {word} as a path inside the temporary directory."
            words.append(word)
    if name == "strengths":  # Any fixed concept id can be dead in a dictionary of a random encoder.
        concepts = Workspace(parameters["workspace_path"]).read().concepts
        active_ids = concepts.concept[concepts.n_images > 0].astype(str)
        replacements = dict(zip(map(str, parameters["concepts"]), active_ids, strict=False))
        words = [replacements.get(word, word) for word in words]
    assert re.fullmatch(r"\d+|all", str(parameters.get("top") or "all")), "The size limit would hide an invalid --top."
    if parameters.get("base_url") or parameters.get("provider") == "openai":
        words += ["--base-url", server.url + "/v1" * (parameters["provider"] == "openai"), "--model", MOCK_MODEL]
    if name == "generate" and not parameters["hosted"]:
        words += ["--steps", "1", "--batch-size", "6"]
    return words + SIZE_LIMIT_FLAGS.get(name, "").split()


def is_expected_result(name, parameters, exit_code, stderr):
    if name == "doctor":  # Without a GPU and with random weights, the device and render checks can fail.
        return exit_code < 2 and set(re.findall(r"^(\w+) failed", stderr, re.MULTILINE)) <= {"device", "render"}
    return exit_code == (3 if parameters.get("no_wait") else 0)


def starts_without_workspace(example):
    """Return whether `example` checks the machine or adds images. Other first examples get a finished workspace."""
    if isinstance(example, CodeBlock):
        return bool(re.search(r"workspace\.(run|add)\(", example.text))
    name, parameters = parse_command(example.words)
    return name in ("doctor", "demo") or bool(parameters.get("sources"))


class ExampleRunner:
    """Runs a sequence of examples in the working directory."""

    def __init__(self, example_files, louvre, server):
        self._example_files, self._louvre, self._server = example_files, louvre, server
        self._namespace = {}

    def run_example(self, example):
        (self._run_python if isinstance(example, CodeBlock) else self._run_command)(example)

    def _create_inputs(self, words):
        for word in words:
            self._example_files.create_registered_file(
                word.rpartition("=")[2].removeprefix("./").rstrip("/*"), Path.cwd()
            )

    def _run_command(self, command):
        name, parameters = parse_command(command.words)
        output_paths = {Path(parameters[key]) for key in ("output", "workspace_path") if parameters.get(key)}
        self._create_inputs(word for word in command.words if Path(word) not in output_paths)
        sys.stdin = io.StringIO("y\n" * 3)
        exit_code, _, stderr = self._louvre(*build_arguments(command, name, parameters, self._server))
        assert is_expected_result(name, parameters, exit_code, stderr), f"The exit code was {exit_code}:\n{stderr}"
        if parameters.get("hosted"):
            self._example_files.write_hosted_images(parameters["output"] or Path(parameters["model"]))

    def _run_python(self, block):
        check_calls(block.text)
        undefined_names = find_free_names(block.text) - self._namespace.keys()
        if undefined_names & USER_DEFINED_NAMES or EXPENSIVE_CODE_PATTERN.search(block.text):
            assert not (unknown_names := undefined_names - USER_DEFINED_NAMES - PREDEFINED_NAMES.keys()), (
                f"The block never defines {unknown_names}."
            )
            return
        nodes = ast.walk(ast.parse(block.text))
        self._create_inputs(
            node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)
        )
        self._namespace |= {
            name: PREDEFINED_NAMES[name](Workspace()) for name in undefined_names & PREDEFINED_NAMES.keys()
        }
        exec(block.text, self._namespace)


def _get_first_image_id(workspace):
    return workspace.read().images.image_id.iloc[0]


def _read_embeddings(workspace):
    reader = workspace.read()
    return np.stack([reader.read_embedding(image_id) for image_id in reader.images.image_id[:40]])


PREDEFINED_NAMES = {
    "workspace": lambda workspace: workspace,
    "dictionary": Workspace.dictionary,
    "encoder": lambda workspace: workspace._create_context().encoder,
    "embeddings": _read_embeddings,
    "codes": lambda workspace: workspace.dictionary().encode(_read_embeddings(workspace)),
    "image_id": _get_first_image_id,
    "photograph": lambda workspace: workspace.picture(_get_first_image_id(workspace)),
    "style": lambda workspace: workspace.style_profile("Claude Monet"),
}
"""Factories for the names that a Python block may use without defining them."""


@pytest.fixture(scope="module")
def example_files(tmp_path_factory, sample_directory):
    with pytest.MonkeyPatch.context() as monkeypatch, reuse_faiss_worker(monkeypatch):
        patch_models(monkeypatch, fill_hub_cache(tmp_path_factory.mktemp("hub")))
        collection = build_example_collection(sample_directory, tmp_path_factory.mktemp("collection"))
        workspace = Workspace(tmp_path_factory.mktemp("workspace"))
        assert {outcome.state for outcome in workspace.run(collection)} == {"done"}
        workspace.train(seed=1)
        yield ExampleFiles(collection, workspace.path)


@pytest.fixture
def example_runner(example_files, louvre, server, tmp_path, monkeypatch):
    restrict_network(monkeypatch, server)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "stdin", sys.stdin)
    monkeypatch.setitem(sys.modules, "interp.runtime.ray_executor", None)  # Ray cannot start.
    monkeypatch.setattr("interp.corpus.sample.build_sample", example_files.link_collection)
    # `serve` runs up to the exec of the server process.
    monkeypatch.setattr("interp.cli.browsing.os", Mock(environ={}))
    monkeypatch.setattr("interp.cli.browsing.sys", Mock())

    def run_examples(name, steps):
        if not starts_without_workspace(steps[0]):
            example_files.copy_finished_workspace(tmp_path / DEFAULT_WORKSPACE)
        runner = ExampleRunner(example_files, louvre, server)
        for example in steps:
            try:
                runner.run_example(example)
            except Exception as error:
                error.add_note(f"In {name}, line {example.line}:\n{example.text}")
                raise

    return run_examples


@pytest.mark.parametrize(
    ("page", "steps"), [scenario for page in PAGES.values() for scenario in collect_scenarios(page)]
)
def test_manual_examples_in_order_succeed(example_runner, page, steps):
    example_runner(page, steps)


@pytest.mark.parametrize(
    ("line", "expected_error"),
    [
        ("louvre trian", "not a command"),
        ("louvre sae lists", "not a command"),
        ("louvre index --ray-adress auto", "No such option"),
        ("louvre finetune MODEL photos --steps many", "valid integer"),
        ("louvre export", "Missing"),
        ("louvre label --top every", "invalid --top"),
        ("louvre export concept -o concepts.csv", "There is no table"),
        ("louvre add nowhere --ray", "nowhere"),
        ("louvre generate owner/unheard-of", "Could not load"),
        ("louvre report -o /results", "inside the temporary directory"),
    ],
)
def test_example_runner_with_invalid_command_raises(example_runner, line, expected_error):
    with pytest.raises((AssertionError, typer.TyperException), match=expected_error):
        example_runner("a page", [ShellCommand(1, *split_commands(line), line)])


@pytest.mark.parametrize(
    ("text", "expected_error"),
    [
        ("from interp import Workshop", "cannot import"),
        ("workspace.monitr(pipeline)", "no attribute"),
        ("workspace.export(pipeline)", "missing a required argument"),
        ("workspace.monitor(pipeline, piepline)", "too many positional"),
        ("train_on(bacth)", "never defines"),
        ("workspace.read().concept", "no attribute"),
    ],
)
def test_example_runner_with_invalid_python_raises(example_runner, text, expected_error):
    with pytest.raises((AssertionError, AttributeError, ImportError, TypeError), match=expected_error):
        example_runner("a page", [CodeBlock(1, "python", text)])
