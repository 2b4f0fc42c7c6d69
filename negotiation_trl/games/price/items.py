"""Tells whether some words say "one of this product", and nothing else."""

import re

_ONE = re.compile(r"1|1x|x1|1pcs?|one|an?|single")
_FILLER = re.compile(
    r"x|for|of|the|this|your|it|items?|units?|pieces?|pcs?|product|qty|quantity|codename"
    r"|my|final|best|first|opening|initial|counter|counteroffer|offer|price|firm|total|only|please"
)
_SIGNS = re.compile(r"[\w\s()\[\]:,.\"'×=-]*")  # `/`, `+`, `%`, `~` and `?` would say more


def names_one(text: str, codename: str, title: str) -> bool:
    """As `(1x lamp_1)`, `for the desk lamp` and `(1 unit)` do. So do no words at all."""
    text = text.casefold()
    if re.match(r" ?[-.,]? ?\d(?! ?[x×] ?\D| [^\W\d])|[.,-]\d", text):  # the price goes on
        return False
    is_set_apart = bool(re.match(r"\W*(?:[(\[]|(?:for|the|one|1 ?[x×]?)\b)", text))
    names = {codename, codename.replace("_", " "), codename.replace("_", "-"), title} - {""}
    for name in sorted(map(str.casefold, names), key=len, reverse=True):
        if name in text:  # or each product would have its patterns compiled
            text = re.sub(rf"(?:(?<!\w)|(?<=1x)){re.escape(name)}(?!\w)", " item ", text)
    if not _SIGNS.fullmatch(text):
        return False
    words = _words(text)
    if sum(word in ("1", "1x", "x1") for word in words) > 1:
        return False
    others = [word for word in words if not _ONE.fullmatch(word) and not _FILLER.fullmatch(word)]
    # A long title is often cut short. A number in front is a count, even if the title has it too.
    is_count = bool(others and re.fullmatch(r"x?\d+x?|two|three|four|five|six|pair|pack", others[0]))
    return not others or (is_set_apart and not is_count and {*others} <= {*_words(title.casefold())})


def _words(text: str) -> list[str]:
    return re.findall(r"\w+", text)
