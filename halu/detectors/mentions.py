"""This module ties the objects that an output mentions to its tokens."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence

from halu.labels.vocabulary import Mention


def mention_tokens(mention: Mention, token_ends: Sequence[int]) -> range:
    """Return the indices of the tokens that spell a mention, given where each token ends. There is at least one."""
    last = len(token_ends) - 1
    first = min(bisect_right(token_ends, mention.start), last)
    return range(first, max(first, min(bisect_left(token_ends, mention.end), last)) + 1)
