"""The grammar of group names, which all commands share."""

import pandas as pd
import pytest

from interp.profiles.selectors import (
    ARTIST_PRECEDENCE,
    DEFAULT_PRECEDENCE,
    STYLE_PRECEDENCE,
    UnknownGroupError,
    resolve_group,
)
from interp.text import suggest_name
from sae.errors import UserError

PRECEDENCES = {"default": DEFAULT_PRECEDENCE, "style": STYLE_PRECEDENCE, "artist": ARTIST_PRECEDENCE}
RECORDS = pd.DataFrame(
    [
        ("cezanne", "art/a/1.png", "artwork", "Paul Cézanne", "Post-Impressionism", None, None),
        ("gauguin", "art/a/2.png", "artwork", "Paul Gauguin", "Post-Impressionism", None, None),
        ("durer", "art/b/3.png", "artwork", "Albrecht Dürer", "Northern Renaissance", None, None),
        ("monet-1", "art/monet/4.png", "artwork", "Claude Monet", None, None, None),
        ("monet-2", "art/b/5.png", "artwork", "Claude Monet", None, None, None),
        ("hokusai", "art/b/6.png", "artwork", "葛飾 北斎", None, None, None),
        ("flux", "outputs/7.png", "generated", "FLUX.1 dev", None, "FLUX", "-1"),
        ("krea", "outputs/8.png", "generated", "Krea", None, "FLUX", "1.5"),
        ("krea-2", "outputs/9.png", "generated", "Krea 2", None, None, None),
        ("studio-1", "outputs/10.png", "generated", "Studio", None, None, None),
        ("studio-2", "Été/11.png", "photo", "Studio", None, None, None),
    ],
    columns=["image_id", "path", "kind", "group", "movement", "family", "score"],
    dtype="str",
).assign(source="/collection")


@pytest.fixture(params=PRECEDENCES)
def precedence(request):
    return PRECEDENCES[request.param]


def resolve_image_ids(selector, precedence):
    return resolve_group(RECORDS, selector, precedence).records["image_id"].tolist()


@pytest.mark.parametrize(
    ("selector", "expected_ids"),
    [
        ("Paul Cézanne", ["cezanne"]),
        ("paul-cezanne", ["cezanne"]),
        ("cezanne", ["cezanne"]),
        ("Ce\u0301zanne", ["cezanne"]),
        ("DURER", ["durer"]),
        ("北斎", ["hokusai"]),
        ("krea", ["krea"]),
        ("renaissance", ["durer"]),
        ("post impressionism", ["cezanne", "gauguin"]),
        ("movement:Northern Renaissance", ["durer"]),
        ("artwork:gauguin", ["gauguin"]),
        ("Photo:studio", ["studio-2"]),
        ("photo", ["studio-2"]),
        ("family=flux", ["flux", "krea"]),
        ("group=durer", ["durer"]),
        ("Score=-1", ["flux"]),
        ("folder=art/a", ["cezanne", "gauguin"]),
        ("art/a/", ["cezanne", "gauguin"]),
        ("ete", ["studio-2"]),
        ({"kind": "generated", "group": "Studio"}, ["studio-1"]),
    ],
)
def test_resolve_group_with_any_precedence_accepts_every_form(selector, expected_ids, precedence):
    assert resolve_image_ids(selector, precedence) == expected_ids


@pytest.mark.parametrize(
    ("selector", "candidates"),
    [
        ("paul", "'Paul Cézanne', 'Paul Gauguin'"),
        ("artwork:paul", "'Paul Cézanne', 'Paul Gauguin'"),
        ("group=paul", "'Paul Cézanne', 'Paul Gauguin'"),
        ("Studio", "generated:Studio, photo:Studio"),
    ],
)
def test_resolve_group_with_ambiguous_name_lists_candidates(selector, candidates, precedence):
    with pytest.raises(UserError, match=f"could be {candidates}"):
        resolve_image_ids(selector, precedence)


@pytest.mark.parametrize(
    ("selector", "message"),
    [
        ("gaugin", "is called 'gaugin'. Did you mean 'Paul Gauguin'"),
        ("photo:cezanne", "No image has the group 'cezanne'"),
        ("famly=FLUX", "no column 'famly'. Did you mean 'family'"),
        ("score=1", "No image has the score '1'"),
        ({"group": "cezanne"}, "No image has the group 'cezanne'"),
        ("", "is called ''. `louvre export images"),
    ],
)
def test_resolve_group_with_unknown_name_raises(selector, message, precedence):
    with pytest.raises(UnknownGroupError, match=message):
        resolve_image_ids(selector, precedence)


def test_resolve_group_with_two_meanings_follows_precedence():
    assert resolve_image_ids("flux", DEFAULT_PRECEDENCE) == ["flux", "krea"]
    assert resolve_image_ids("flux", STYLE_PRECEDENCE) == ["flux"]
    assert resolve_image_ids("monet", DEFAULT_PRECEDENCE) == ["monet-1"]
    assert resolve_image_ids("monet", STYLE_PRECEDENCE) == ["monet-1", "monet-2"]


def test_suggest_name_prefers_full_name_and_returns_none_without_match():
    assert suggest_name("krae", ["Krea", "Krea 2"]) == "Krea"
    assert suggest_name("cezane", ["Paul Cézanne"]) == "Paul Cézanne"
    assert suggest_name("rembrandt", ["Paul Cézanne"]) is None
