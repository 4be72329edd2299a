import subprocess
import sys

from PIL import Image

from interp.autointerp.lexicon import CATEGORY_NAMES, TERMS
from interp.autointerp.pixel_statistics import measure_image
from interp.workspace.labels import UNCLEAR


def test_lexicon_has_over_300_unique_term_names():
    names = [term.name for term in TERMS]
    assert len(set(names)) == len(names) > 300
    assert UNCLEAR not in names


def test_category_ids_are_stable_and_all_but_subject_are_aesthetic():
    aesthetic_categories = {"style", "texture", "colour", "light", "reflection", "form"}
    assert set(CATEGORY_NAMES) == aesthetic_categories | {"subject"}
    assert {(term.category, term.aesthetic) for term in TERMS} == {
        (category_id, category_id in aesthetic_categories) for category_id in CATEGORY_NAMES
    }


def test_term_cues_are_nonempty_and_unique():
    cues = [frozenset(term.cues) for term in TERMS]
    assert all(cues)
    assert len(set(cues)) == len(cues)


def test_pixel_statistics_are_aesthetic_terms():
    assert set(measure_image(Image.new("RGB", (8, 8)))) <= {term.name for term in TERMS if term.aesthetic}


def test_lexicon_and_names_do_not_import_torch():
    code = "import sys, interp.autointerp.lexicon, interp.autointerp.names; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
