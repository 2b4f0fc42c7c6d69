"""Lets the readers and the stock texts, which know dollars, serve a game in any `currency`. No amount is converted."""

import re
from functools import cache

from .money import before_amount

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
_APART_FROM_WORDS = r"(?:(?<![^\W\d_])|(?![a-z]))(?:{})(?:(?![^\W\d_])|(?<![a-z]))"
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
def amounts_in(currency: str) -> re.Pattern[str]:
    """Finds an amount of money. Its digits are the group `before` or `after`, by where the currency stands."""
    mark = _APART_FROM_WORDS.format(_DOLLARS if currency == "$" else _own(currency))
    number = r"\d(?:[\d,.]{0,30}\d)?"
    return re.compile(rf"{mark} ?(?P<before>{number})|(?<![\w.,])(?P<after>{number}) ?{mark}(?! ?\d)", re.I)


@cache
def _marks(currency: str) -> re.Pattern[str]:
    return re.compile(_APART_FROM_WORDS.format(f"(?P<own>{_own(currency)})|{_DOLLARS}"), re.I)


def _own(currency: str) -> str:
    return "|".join([re.escape(currency), *(each for each in _SPELLINGS if re.fullmatch(each, currency, re.I))])
