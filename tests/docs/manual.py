"""Parsers for the README and the pages under docs/, and look-ups in the command line that they describe."""

import re
import shlex
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import typer
from markdown_it import MarkdownIt

from interp.cli.main import app

ROOT = Path(__file__).parents[2]
REFERENCE_DIRECTORY = ROOT / "docs" / "reference"
ROOT_COMMAND = typer.main.get_command(app)
SHELL_LANGUAGES = ("sh", "bash", "shell", "console", "")
FLAG_PATTERN = re.compile(r"(?<![\w-])--?[a-z][\w-]*")


class ShellCommand(NamedTuple):
    line: int
    words: list[str]
    """The arguments after shell splitting, starting with the program's name."""
    text: str


class CodeBlock(NamedTuple):
    line: int
    language: str
    text: str

    def parse_commands(self):
        if self.language not in SHELL_LANGUAGES:
            return
        lines = list(enumerate(self.text.splitlines(), self.line))
        if self.text.startswith("$ "):  # The other lines are output.
            lines = [(line_number, text[2:]) for line_number, text in lines if text.startswith("$ ")]
        if not self.language:  # It may be a listing of files.
            lines = [
                (line_number, text) for line_number, text in lines if re.search(r"^(python|make) |\blouvre ", text)
            ]
        continued_text = ""
        for line_number, text in lines:
            if text.endswith("\\"):
                continued_text += text[:-1]
                continue
            text, continued_text = continued_text + text, ""
            yield from (ShellCommand(line_number, words, text) for words in split_commands(text))


def split_commands(line):
    """Return the arguments of each command in the shell list or pipeline `line`.

    Variable assignments, redirections and the program's directory are removed.
    """
    lexer = shlex.shlex(line, posix=True, punctuation_chars=True)
    lexer.whitespace_split = True
    commands, is_redirected = [[]], False
    for word in lexer:
        if word in ("&&", "||", "|", ";", "&", "(", ")"):
            commands.append([])
            is_redirected = False
        elif word in (">", ">>", "<"):
            is_redirected = True
        elif not is_redirected and (commands[-1] or not re.match(r"\w+=", word)):
            commands[-1].append(word)
    return [[Path(words[0]).name, *words[1:]] for words in commands if words]


class ManualPage:
    def __init__(self, path):
        self.path, self.text = path, path.read_text(encoding="utf-8")
        self._tokens = MarkdownIt("commonmark").enable("table").parse(self.text)
        self._inline = [child for token in self._tokens for child in token.children or []]

    def __str__(self):
        return self.path.relative_to(ROOT).as_posix()

    @cached_property
    def blocks(self):
        code_tokens = (token for token in self._tokens if token.type in ("fence", "code_block"))
        return [CodeBlock(token.map[0] + 2, token.info.strip(), token.content) for token in code_tokens]

    @property
    def commands(self):
        return [command for block in self.blocks for command in block.parse_commands()]

    @property
    def spans(self):
        """The inline code spans."""
        return [token.content for token in self._inline if token.type == "code_inline"]

    @property
    def links(self):
        return [token.attrs[key] for token in self._inline for key in ("href", "src") if key in token.attrs]

    @cached_property
    def _headings(self):
        """The level, such as "h2", and the inline token of each heading."""
        return [(token.tag, content) for token, content in pairwise(self._tokens) if token.type == "heading_open"]

    def get_topic(self, line):
        """Return the title of the last second-level heading before `line`, or "" if there is none."""
        titles = [heading.content for level, heading in self._headings if level == "h2" and heading.map[0] < line]
        return titles[-1] if titles else ""

    @cached_property
    def sections(self):
        """The text under each heading, keyed by its GitHub anchor."""
        lines, text_by_anchor = self.text.splitlines(), {}
        headings = [heading for _, heading in self._headings]
        end_lines = [heading.map[0] for heading in headings[1:]] + [len(lines)]
        for heading, end_line in zip(headings, end_lines, strict=False):
            title = "".join(child.content for child in heading.children).lower()
            anchor = base_anchor = re.sub(r"[^\w -]", "", title).replace(" ", "-")
            repeat_count = 0
            while anchor in text_by_anchor:
                repeat_count += 1
                anchor = f"{base_anchor}-{repeat_count}"
            text_by_anchor[anchor] = "\n".join(lines[heading.map[1] : end_line])
        return text_by_anchor


PAGES = {path: ManualPage(path) for path in [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]}


def get_reference_page(name):
    return PAGES[REFERENCE_DIRECTORY / name]


def find_command(words):
    """Return the name of the deepest command that `words` start with, that command, and the remaining words."""
    command, depth = ROOT_COMMAND, 0
    while words[depth : depth + 1] and words[depth] in getattr(command, "commands", ()):
        command, depth = command.commands[words[depth]], depth + 1
    return " ".join(words[:depth]), command, words[depth:]


def iterate_commands(group=ROOT_COMMAND, prefix=""):
    for name, command in group.commands.items():
        if hasattr(command, "commands"):
            yield from iterate_commands(command, f"{prefix}{name} ")
        else:
            yield prefix + name, command


def list_options(command):
    """Return the spellings of each option of `command`, such as ["--output", "-o"]. A negation is a separate option."""
    spellings = [names for parameter in command.params for names in (parameter.opts, parameter.secondary_opts)]
    return [names for names in spellings if names and names[0].startswith("-")]


def list_flags(command):
    return {"--help", *(name for names in list_options(command) for name in names)}
