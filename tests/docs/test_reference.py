"""Check that the manual's links and names exist, and that its reference is complete."""

import pkgutil
import re
import tomllib
from urllib.parse import unquote, urlsplit

import pytest

from interp import Workspace
from interp.pipeline.export import EXPORT_TABLE_STAGES
from interp.settings import PRESETS, apply_overrides
from tests.docs.manual import (
    FLAG_PATTERN,
    PAGES,
    ROOT,
    ROOT_COMMAND,
    SHELL_LANGUAGES,
    ManualPage,
    find_command,
    get_reference_page,
    iterate_commands,
    list_flags,
    list_options,
)

COMMANDS = dict(iterate_commands())
LOUVRE_FLAGS = list_flags(ROOT_COMMAND).union(*map(list_flags, COMMANDS.values()))
OTHER_PROGRAMS_FLAGS = {"--resize_mode"}
parametrize_pages = pytest.mark.parametrize("page", PAGES.values(), ids=str)


def iterate_local_links(page):
    for link in map(urlsplit, page.links):
        if not link.scheme:
            yield (page.path.parent / unquote(link.path)).resolve() if link.path else page.path, unquote(link.fragment)


def find_benchmark_flags(text):
    """Return the flags of the benchmark scripts that `text` names."""
    files = [ROOT / "benchmarks" / f"{name}.py" for name in re.findall(r"\bbenchmarks[/.](?!md\b)(\w+)", text)]
    return {flag for file in files for flag in FLAG_PATTERN.findall(file.read_text(encoding="utf-8"))}


@pytest.mark.parametrize("page", [*PAGES.values(), ManualPage(ROOT / "CHANGELOG.md")], ids=str)
def test_page_links_and_anchors_resolve(page):
    broken_links = [
        f"{path.name}#{anchor}"
        for path, anchor in iterate_local_links(page)
        if not path.exists() or (anchor and path in PAGES and anchor not in PAGES[path].sections)
    ]
    assert not broken_links


def test_all_pages_are_reachable_from_readme():
    reachable_paths = [ROOT / "README.md"]
    for path in reachable_paths:
        reachable_paths += {target for target, _ in iterate_local_links(PAGES[path]) if target in PAGES} - set(
            reachable_paths
        )
    assert not {path.name for path in PAGES if path not in reachable_paths}


@parametrize_pages
def test_page_commands_are_all_detected_as_examples(page):
    for block in page.blocks:
        if block.language not in SHELL_LANGUAGES:
            assert not re.search(r"^\W*louvre \w", block.text, re.MULTILINE), f"Mark line {block.line}'s block as sh."
    for command in page.commands:
        assert "louvre" not in command.words[1:] or command.words[0] in ("cd", "git"), f"Put louvre first: {command}"


@parametrize_pages
def test_inline_commands_and_flags_exist(page):
    page_flags, invalid_spans = LOUVRE_FLAGS | OTHER_PROGRAMS_FLAGS | find_benchmark_flags(page.text), []
    for span in page.spans:
        _, program_prefix, arguments = span.partition("louvre ")
        words = (arguments if program_prefix else span).split()
        name, command, remaining_words = find_command(words)
        if (
            hasattr(command, "commands")
            and remaining_words
            and remaining_words[0][0].isalpha()
            and (program_prefix or name)
        ):
            invalid_spans.append(span)
        elif program_prefix or name or span.startswith("--"):
            valid_flags = list_flags(command) if name else page_flags
            if set(FLAG_PATTERN.findall(" ".join(words))) - valid_flags:
                invalid_spans.append(span)
    assert not invalid_spans


@parametrize_pages
def test_benchmarks_and_make_targets_exist(page):
    targets = re.findall(r"^(\w+):", (ROOT / "Makefile").read_text(encoding="utf-8"), re.MULTILINE)
    for text in [*page.spans, *(" ".join(command.words) for command in page.commands)]:
        if match := re.search(r"\bbenchmarks[/.]\w+(.*)", text):
            assert set(FLAG_PATTERN.findall(match[1])) <= find_benchmark_flags(text) | LOUVRE_FLAGS, text
        if match := re.match(r"make (\w+)", text):
            assert match[1] in targets


@parametrize_pages
def test_inline_methods_and_modules_exist(page):
    for span in page.spans:
        for method in re.findall(r"\b[Ww]orkspace\.(\w+)", span):
            assert hasattr(Workspace(), method), span
        if match := re.match(r"(interp|steering|sae)(\.(?!pt\b|safetensors\b|py\b)\w+)+", span):
            pkgutil.resolve_name(match[0])


@parametrize_pages
def test_inline_source_paths_exist(page):
    paths = [span for span in page.spans if re.fullmatch(r"(interp|sae|steering|dashboards|tests)/[\w./*-]*", span)]
    assert not [path for path in paths if not any(ROOT.glob(path))]


def test_command_reference_lists_every_command_with_exact_options():
    page, documented_flags = get_reference_page("commands.md"), {}
    tables = "\n".join(text for text in page.sections.values() if "| Command | Purpose | Options |" in text)
    for usage, options in re.findall(r"^\| `([^`]+)` \|.*\|(.*)\|$", tables, re.MULTILINE):
        name = find_command(usage.split())[0]
        shared_options = "".join(page.sections[anchor] for anchor in re.findall(r"\(#([\w-]+)\)", options))
        documented_flags[name] = set(FLAG_PATTERN.findall(" ".join(re.findall("`([^`]+)`", options + shared_options))))
    assert documented_flags.keys() == COMMANDS.keys()
    for name, command in COMMANDS.items():
        flags = documented_flags[name] | {"--workspace", "--json"}
        assert not flags - list_flags(command), f"{name} has no such option."
        assert not [names for names in list_options(command) if not flags & set(names)], f"Add these to {name}'s row."
    assert not LOUVRE_FLAGS - set(FLAG_PATTERN.findall(page.text))


def test_command_reference_lists_every_table():
    documented_tables = set(
        re.findall(r"^\| `([\w-]+)`", get_reference_page("commands.md").sections["tables"], re.MULTILINE)
    )
    assert documented_tables == {re.sub("^audit-.*", "audit-NAME", table) for table in EXPORT_TABLE_STAGES}
    audit_tables = set(re.findall(r"`(\w+)`", get_reference_page("audit.md").sections["audit-tables"]))
    assert (
        not {table[6:].replace("-", "_") for table in EXPORT_TABLE_STAGES if table.startswith("audit-")} - audit_tables
    )


def test_settings_reference_lists_every_setting_with_default():
    (text,) = [block.text for block in get_reference_page("settings.md").blocks if block.language == "toml"]
    assert apply_overrides(PRESETS["local"], tomllib.loads(text)) == PRESETS["local"]
    parts = re.split(r"^\[(\w+)\]", text, flags=re.MULTILINE)
    sections = dict(zip(parts[1::2], parts[2::2], strict=True))
    for key, value in PRESETS["local"].model_dump().items():
        names, section_text = (value, sections[key]) if isinstance(value, dict) else ([key], parts[0])
        assert not [name for name in names if not re.search(rf"\b{name}\b", section_text)], key
