"""This module converts between a model's token ids and text."""

import functools
import re
from typing import Any

from tokenizers.decoders import DecodeStream


class TokenizationMixin:
    """This mixin gives `Model` the methods that need only its transformers tokenizer."""

    tokenizer: Any

    @functools.cached_property
    def word_tokens(self) -> dict[int, str]:
        """Return the text of each token that begins a lower-case word, by token id in rising order."""
        tokens = sorted((i, token) for token, i in self.tokenizer.get_vocab().items())
        # Byte-level BPE marks the start of a word with Ġ, and SentencePiece with ▁.
        return {i: token[1:] for i, token in tokens if re.fullmatch("[Ġ▁][a-z]{2,}", token)}

    @functools.cached_property
    def newline_ids(self) -> frozenset[int]:
        """Return the ids of the tokens whose text begins with a line break."""
        texts = self.tokenizer.batch_decode([[i] for i in range(len(self.tokenizer))])
        return frozenset(i for i, text in enumerate(texts) if text.startswith("\n"))

    def tokenize(self, text: str, after: str = "\n") -> list[int]:
        """Return the token ids that `text` has when it follows the character `after`.

        A word is tokenised differently at the start of a text and in its middle, so the caller says what precedes it. A
        space is put between the two unless one of them supplies it. No special token is added.
        """
        anchor = self.tokenizer(after, add_special_tokens=False)["input_ids"]
        text = (" " if after.strip() and text[:1].strip() else "") + self.escape_control_tokens(text)
        joined = self.tokenizer(after + text, add_special_tokens=False)["input_ids"]
        if joined[: len(anchor)] == anchor:
            return joined[len(anchor) :]
        return self.tokenizer(text, add_special_tokens=False)["input_ids"]

    def detokenize(self, ids: list[int]) -> tuple[str, list[int]]:
        """Return the stripped text of these token ids, and the character offset at which each token ends in it."""
        raw = self.tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        text, end = raw.strip(), len(raw.lstrip()) - len(raw)
        stream, ends = DecodeStream(skip_special_tokens=True), []
        for token in ids:
            end += len(stream.step(self.tokenizer.backend_tokenizer, token) or "")
            ends.append(min(max(end, 0), len(text)))
        return text, ends

    def escape_control_tokens(self, text: str) -> str:
        """Put a space inside any control token that a user's text spells, such as `<image>`, so that it stays text."""
        return self._control_token_pattern.sub(lambda match: f"{match[0][0]} {match[0][1:]}", text)

    @functools.cached_property
    def _control_token_pattern(self) -> re.Pattern[str]:
        """Return a pattern that matches the text of any special token, or nothing if the tokenizer has none."""
        added = [token.content for token in self.tokenizer.added_tokens_decoder.values() if token.special]
        spelled = [re.escape(token) for token in added if len(token) > 1]
        return re.compile("|".join(spelled) or "(?!)")
