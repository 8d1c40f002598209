"""Finding and describing the sample that doesn't fit its batch."""

from collections import Counter
from collections.abc import Hashable, Sequence

from feedline.errors import BatchError

PAD_OR_LIST = (
    "Pad the field with batchify.Pad or keep it as a list with batchify.AsList; "
    "batchify.Group gives each field its own function."
)


def odd_and_usual(traits: Sequence[Hashable]) -> tuple[int, int]:
    """The first row that lacks the commonest trait, and the first that has it."""
    # By majority, since the first sample is as likely as any to be the odd one.
    usual = Counter(traits).most_common(1)[0][0]
    return next(row for row, trait in enumerate(traits) if trait != usual), traits.index(usual)


def mismatch(
    field: str,
    traits: Sequence[Hashable],
    descriptions: Sequence[str],
    remedy: str = PAD_OR_LIST,
) -> BatchError:
    """The error for rows whose `traits` differ. A description reads like "has shape (3,)"."""
    odd, usual = odd_and_usual(traits)
    return BatchError(
        f"{field} {descriptions[odd]} in row {odd} of the batch, "
        f"but {descriptions[usual]} in row {usual}. {remedy}",
        row=odd,
    )
