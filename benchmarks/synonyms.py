"""How many true and false synonyms the local taxonomy merges, on model-written pairs that it was not tuned on."""

import re
import tempfile

from interp import Workspace
from interp.autointerp.taxonomy.items import TaxonomyItem
from interp.autointerp.taxonomy.local import LocalTaxonomyBuilder
from interp.workspace.taxonomies import LabelText, Placement

SYNONYM_PAIRS = """
golden light = golden lighting, muted colours = muted color palette
ink drawing = ink drawings, misty forest = foggy forest
rough texture = coarse texture, backlit subject = backlighting
pastel tones = pastel hues, smiling faces = smiling face
wood grain = wooden grain, night sky = nighttime sky
glossy finish = gloss finish, aerial view = overhead view
snowy mountains = snow-covered mountains, reflective surface = reflective surfaces
bold outlines = thick outlines, city street = urban street
vintage photo = vintage photograph, swirling patterns = swirl patterns
sepia tone = sepia tint, dogs = puppies and dogs
"""
CONTRASTING_PAIRS = """
high-key light = low-key light, white background = black background
thick outlines = thin outlines, warm colours = cool colours
shallow focus = deep focus, morning light = evening light
rough texture = smooth texture, red flowers = yellow flowers
front view = side view, glossy finish = matte finish
clear sky = cloudy sky, oil painting = acrylic painting
indoor portrait = outdoor portrait, large dots = small dots
top lighting = side lighting, pale blue = pale green
smiling faces = frowning faces, wet street = dry street
early renaissance = late renaissance, light on dark = dark on light
"""


def main() -> None:
    with tempfile.TemporaryDirectory() as directory:
        context = Workspace(directory, taxonomy={"provider": "local"})._create_context()
        for kind, text in (("synonyms", SYNONYM_PAIRS), ("near misses", CONTRASTING_PAIRS)):
            pairs = [pair.split(" = ") for pair in re.split(r", |\n", text.strip())]
            # One category per pair, so that a name is compared only with its partner.
            placements = {LabelText(name): Placement(str(index)) for index, pair in enumerate(pairs) for name in pair}
            links = LocalTaxonomyBuilder(
                context, [TaxonomyItem(wording, True, "style") for wording in placements]
            ).find_synonym_pairs({}, placements)
            print(f"{len(links)} of {len(pairs)} {kind} merged: {links}")


if __name__ == "__main__":
    main()
