"""This module separates the reasoning that a model writes for itself from the answer that it gives."""

import re

_NAME = r"""(?:\w+:)?(?:think(?:ing)?|thoughts?(?:[_ ]process)?|reason(?:ing)?|reflection|scratch_?pad|analysis
    |rationale|(?:inner|internal)_(?:monologue|thoughts?)|chain[_-]of[_-]thought|cot)"""
_ANSWER = r"(?:(?:final_?)?answer|final|response|output|solution)"

# gpt-oss marks its channels with special tokens. Decoding drops them, which leaves "analysis...assistantfinal".
_MARKER = re.compile(
    rf"""(?P<open>
        <\|?{_NAME}(?:\s+\w+="[^"<>]*")*\s*\|?>|\[{_NAME}\](?=[\s\S]*\[/{_NAME}\])|\[think\]|◁{_NAME}▷
        |<\|(?:begin_of|start)_{_NAME}\|>|<\|{_NAME}_(?:start|begin)\|>
        |<\|channel\|?>(?:analysis|thought)|\A(?-i:analysis(?=[A-Z]))|\A\s*thinking\.\.\.(?=[\s\S]*done\ thinking)
        |\A\s*here\ is\ my\ thought\ process:
    )|(?P<close>
        <\|?/{_NAME}\s*\|?>|\[/{_NAME}\]|◁/{_NAME}▷|<\|end(?:_of)?_{_NAME}\|>|<\|{_NAME}_end\|>
        |<\|channel\|>final<\|message\|>|<channel\|>|assistantfinal|\.\.\.done\ thinking\.
    )|(?P<answer>
        <{_ANSWER}>|<\|(?:begin_of|start)_{_ANSWER}\|>|here\ is\ my\ response:
    )|</{_ANSWER}>|<\|\w+\|>""",
    re.VERBOSE | re.IGNORECASE,
)


def mask_reasoning(output: str) -> str:
    """Return the output with its reasoning and markup replaced by spaces, so that offsets still hold.

    Reasoning that is never closed runs to the end of the output, or to an answer tag. A closing tag that was
    never opened ends reasoning that began with the output, since many chat templates write the opening tag.
    """
    # Most outputs have no marker, and this is many times quicker than the pattern.
    lower = output.lower()
    if not any(sign in lower for sign in ("<", "[", "◁", "analysis", "assistantfinal", "thinking", "here is my")):
        return output
    pieces: list[str] = []
    depth = end = 0
    for marker in _MARKER.finditer(output):
        text = output[end : marker.start()]
        pieces += [" " * len(text) if depth else text, " " * len(marker[0])]
        end = marker.end()
        if marker["open"]:
            depth += 1
        elif marker["answer"]:
            depth = 0
        elif marker["close"] and depth:
            # A model may repeat the tag that its template has opened, and close it once.
            depth = depth - 1 if _closes_again(output, end) else 0
        elif marker["close"]:
            pieces = [" " * end]
    return "".join(pieces) + (" " * (len(output) - end) if depth else output[end:])


def final_answer(output: str) -> str:
    """Return what the output says outside its reasoning. It is empty if the output stopped while reasoning."""
    return mask_reasoning(output).strip()


def opens_reasoning(text: str) -> bool:
    """Return whether the text ends inside a block of reasoning, so that what follows it would be no answer."""
    return not final_answer(f"{text} answer").endswith("answer")


def _closes_again(output: str, start: int) -> bool:
    """Return whether another marker that closes reasoning comes after the position `start`."""
    return any(marker["close"] for marker in _MARKER.finditer(output, start))
