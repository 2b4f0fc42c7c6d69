"""Lets the readers and the stock texts, which know dollars, serve a game in any `currency`. No amount is converted."""

import re
from functools import cache

from ...catalog.money import before_amount

_DOLLARS = r"US ?\$|\$|USD|(?:US )?dollars?|bucks|美元"
# Each is all the spellings of one currency.
_SPELLINGS = [
    "€|EUR|euros?",
    "£|GBP|pounds?|quid",
    "¥|JPY|yen|円",
    "¥|CNY|RMB|yuan|元",
    "₹|INR|Rs|rupees?",
    "₩|KRW",
    "CHF|Fr|francs?",
    "zł|PLN|z[lł]oty",
    r"R\$|BRL|reais",
    r"US\$|USD|\$|dollars?|bucks",
    r"CA?\$|CAD|\$|dollars?|bucks",
    r"AU?\$|AUD|\$|dollars?|bucks",
    r"NZ\$|NZD|\$|dollars?|bucks",
]
_DECIMAL_COMMA = re.compile(r"(?<![\d.,])(\d{1,13}),(\d\d)(?![.,]?\d)")


def in_dollars(text: str, currency: str) -> str:
    """With this currency written as `$`, and dollars, where they are foreign, as a sign that no reader knows."""
    if currency == "$":
        return text
    text = _marks(currency).sub(lambda found: "$" if found["own"] else "¤", text)
    return _DECIMAL_COMMA.sub(r"\1.\2", re.sub(r"(?<=\$) (?=\d)|(?<=\d) (?=\$(?! ?\d))", "", text))


def from_dollars(text: str, currency: str) -> str:
    """A stock text, such as a prompt's `[BUY] $M offers M dollars`, in this currency."""
    if currency == "$":
        return text
    return re.sub(r"\$(?=\d|M\b)|(?<=\bM )dollars", lambda found: _renamed(found[0], currency), text)


def _renamed(mark: str, currency: str) -> str:
    return before_amount(currency) if mark == "$" else f"in {currency}"


@cache
def _marks(currency: str) -> re.Pattern[str]:
    own = [re.escape(currency), *(each for each in _SPELLINGS if re.fullmatch(each, currency, re.I))]
    apart_from_words = r"(?:(?<![^\W\d_])|(?![a-z]))(?:{})(?:(?![^\W\d_])|(?<![a-z]))"
    return re.compile(apart_from_words.format(f"(?P<own>{'|'.join(own)})|{_DOLLARS}"), re.I)
