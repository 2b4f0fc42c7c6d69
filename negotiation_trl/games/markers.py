"""Recognises text that some model's tokenizer would take for a special token."""

import re

# <|im_end|>, </s>, <start_of_turn>, <think>, [INST] and their like; the game's own action tags are none.
MARKER = re.compile(r"<[^\s<>]{1,48}>|\[(?!(?:BUY|SELL|PROPOSE|DEAL|REJECT|QUIT)\])/?[A-Z_]{3,24}\]")


def defuse(text: str) -> str:
    """Break each marker with a zero-width space, for a server whose tokenizer is out of reach."""
    return re.sub(f"(?={MARKER.pattern})(.)", "\\1\u200b", text)
