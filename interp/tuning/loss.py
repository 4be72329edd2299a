"""The profile loss for a target that is selected by group name."""

from collections.abc import Sequence

from interp.audit.inputs import load_vocabulary
from interp.profiles.targets import find_target
from interp.runtime.context import Context
from steering.profile_loss import ProfileLoss


def build_profile_loss(context: Context, target_groups: str | Sequence[str], all_concepts: bool) -> ProfileLoss:
    """Return the loss toward the profile of `target_groups`, over the vocabulary of the audit and the monitor."""
    target, concepts = find_target(context, target_groups), load_vocabulary(context, all_concepts).table["concept"]
    return ProfileLoss(context.encoder, context.get_dictionary_store().dictionary, target.mean, concepts.to_numpy())
