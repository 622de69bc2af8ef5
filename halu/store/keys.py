"""The keys of stored rows. A key is a hash of what the row was computed from, and never of an id or a location."""

import hashlib
import json
from collections.abc import Sequence
from typing import Any

KEY_CHARACTERS = 24


def content_key(content: Any) -> str:
    """Return the key of some bytes, or of a JSON value."""
    encoded = content if isinstance(content, bytes) else json.dumps(content, sort_keys=True).encode()
    return hashlib.sha256(encoded).hexdigest()[:KEY_CHARACTERS]


def input_key(question: str | None, context: str | None, picture_key: str | None, output: str | None) -> str:
    """Return the key of an example's conversation, which is also the key of its generation.

    A question is a conversation of one turn. Parts that an example lacks are left out, so that new kinds of part
    change no stored key. `output` is a logged output, which is read in place of generating one.
    """
    conversation = {
        "messages": None if question is None else [{"role": "user", "content": question}],
        "passages": None if context is None else [context],
        "image": picture_key,
        "output": output,
    }
    return content_key({part: value for part, value in conversation.items() if value is not None})


def output_key(key: str, output: Sequence[Any]) -> str:
    """Return the key of everything that is computed from one exact output: its states, labels and extra passes.

    In bfloat16 one prompt can give two outputs, so the prompt's `key` alone could pair states with another text.
    """
    return content_key([key, *output])
