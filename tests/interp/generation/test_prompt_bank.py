import json
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from interp.generation.prompt_bank import export_bank, load_builtin_bank, read_bank
from interp.generation.prompt_checks import _load_phrase_index, check_bank, find_style_terms
from interp.workspace.atomic_files import hash_values
from sae.errors import UserError


def write_and_read_bank(tmp_path, text, name="bank.txt"):
    (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return read_bank(tmp_path / name)


def test_builtin_bank_hash_is_unchanged():
    bank = load_builtin_bank()
    assert (bank.name, hash_values(bank.prompts.to_numpy().tolist())) == ("louvre-1", "cd8e1fa7046790da")


def test_builtin_bank_is_large_varied_and_has_no_style_terms():
    prompts = load_builtin_bank().prompts
    assert prompts.prompt.nunique() == len(prompts) >= 500
    words = prompts.prompt.str.lower().str.split()
    assert max(Counter(tuple(prompt[:2]) for prompt in words).values()) < len(prompts) / 40
    assert words.str.len().min() == 1 and words.str.len().max() > 20
    assert prompts.topic[:13].nunique() == 13
    assert check_bank(load_builtin_bank()).details["flags"] == []


@pytest.mark.parametrize(
    ("prompt", "category", "words"),
    [
        ("WATERCOLOURS of a barn", "medium", "watercolours"),
        ("a barn, oil-on-canvas", "medium", "oil on canvas"),
        ("a 1920s barn", "period", "1920s"),
        ("a 21st-century barn", "period", "21st century"),
        ("a barn after Cézanne's heart", "artist", "cezanne"),
        ("a barn by Vincent van Gogh", "artist", "van gogh"),
        ("a barn by Ida Nobody, with hens", "artist", "by Ida Nobody"),
        ("a barn at golden hour", "lighting", "golden hour"),
        ("a barn, 200mm lens", "camera", "200mm lens"),
        ("a barn, f/1.8", "camera", "f 1 8"),
        ("a barn, 8K", "finish", "8k"),
    ],
)
def test_find_style_terms_with_style_term_returns_category(prompt, category, words):
    assert find_style_terms(prompt) == [(category, words)]


@pytest.mark.parametrize(
    "prompt",
    [
        "a photographer counting her money",
        "olive oil on a canvas bag",
        "a man painting a fence outside the drawing room",
        "a girl lighting a candle as lightning strikes",
        "a woman in her 30s with a contact lens",
        "a bench by Lake Como",
        "a constable surrenders a 10mm bolt",
    ],
)
def test_find_style_terms_with_neutral_prompt_returns_nothing(prompt):
    assert find_style_terms(prompt) == []


def test_find_style_terms_matches_every_listed_phrase():
    for phrase, category in _load_phrase_index().categories.items():
        categories = [term.category for term in find_style_terms(" ".join(phrase).replace("#", "7"))]
        assert categories == ([category] if category else []), phrase


@settings(max_examples=50, deadline=None)
@given(st.text())
def test_find_style_terms_after_arbitrary_text_matches(text):
    assert ("camera", "bokeh") in find_style_terms(f"{text} , Bokeh")


def test_prompts_check_reports_line_numbers_and_exit_code(louvre, tmp_path):
    write_and_read_bank(tmp_path, "# my photos\na cat\n\na photo of a dog\n")
    exit_code, stdout, _ = louvre("prompts", "check", tmp_path / "bank.txt", "--json")
    assert (exit_code, [(term["line"], term["words"]) for term in json.loads(stdout)["flags"]]) == (1, [(4, "photo")])
    assert louvre("prompts", "check")[:2] == (0, "louvre-1: no style words in 520 prompts.\n")


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("\ufeffa  dog \r\n\r\ncats, two\r\na dog\r\n", "b.TXT"),
        ('My prompts;\nTopic;Prompt\nx;a dog\n;\ny;"cats, two"\n', "b.csv"),
        ("Prompt\tTopic\na dog\tx\ncats, two\ty\n", "b.txt"),
    ],
)
def test_read_bank_with_same_prompts_in_other_format_has_same_name(tmp_path, text, name):
    expected_bank, actual_bank = (
        write_and_read_bank(tmp_path, "cats, two\na dog\n"),
        write_and_read_bank(tmp_path, text, name),
    )
    assert actual_bank.name == expected_bank.name and sorted(actual_bank.prompts.prompt_id) == sorted(
        expected_bank.prompts.prompt_id
    )


def test_read_bank_with_same_ids_and_other_prompts_has_other_name(tmp_path):
    assert (
        len({write_and_read_bank(tmp_path, f"id,prompt\n1,{prompt}\n", "b.csv").name for prompt in ("a cat", "a dog")})
        == 2
    )


def test_export_bank_escapes_formulas_and_round_trips(tmp_path):
    export_bank(write_and_read_bank(tmp_path, "=a cat\n"), tmp_path / "out.csv")
    assert "'=a cat" in (tmp_path / "out.csv").read_text()
    assert read_bank(tmp_path / "out.csv").prompts.prompt.tolist() == ["=a cat"]


@pytest.mark.parametrize("name", ["out.txt", "out.csv"])
def test_export_bank_round_trips(tmp_path, name):
    export_bank(load_builtin_bank().limit_prompts(30), tmp_path / name)
    reloaded_bank = read_bank(tmp_path / name)
    assert (reloaded_bank.name, reloaded_bank.prompts.prompt_id.tolist()) == (
        "louvre-1",
        load_builtin_bank().prompts.prompt_id[:30].tolist(),
    )


@pytest.mark.parametrize(
    ("text", "name", "message"),
    [
        ("\n# nothing\n", "b.txt", "contains no prompts"),
        ("a cat".encode("utf-16"), "b.txt", "not UTF-8"),
        ("a cat".encode("utf-16-le"), "b.txt", "not UTF-8"),
        ("a cat\n", "b.csv", 'no column named "prompt"'),
        ("id,prompt\n1,a\n1,b\n", "b.csv", "row 3 repeats a prompt_id"),
        ("id,prompt\n1,\n", "b.csv", "row 2 has no prompt"),
        ("prompt_set,prompt\nlouvre-1,a wombat\n", "b.csv", "differs from the bank louvre-1"),
        ("[]", "b.json", r"not a \.txt, \.csv, \.tsv, \.jsonl"),
    ],
)
def test_read_bank_with_invalid_file_raises(tmp_path, text, name, message):
    with pytest.raises(UserError, match=message):
        write_and_read_bank(tmp_path, text, name)
