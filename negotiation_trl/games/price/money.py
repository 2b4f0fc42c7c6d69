"""Money as whole cents, read and written in any `currency`. The readers know dollars, and no amount is converted."""

import re
from decimal import ROUND_HALF_UP, Decimal
from functools import cache

# Thirteen digits of dollars still fit a float to the cent.
_AMOUNT = re.compile(r"(?:[1-9]\d{0,2}(?:,\d{3}){1,3}|\d{1,13})(?:\.\d+)?|\.\d+", re.ASCII)


def parse_cents(text: str) -> int | None:
    """`$1,150.50` as 115050, rounded to the cent; None unless the text reads in exactly one way."""
    amount = text.strip().removeprefix("$").lstrip()
    if not _AMOUNT.fullmatch(amount):
        return None
    return int(Decimal(amount.replace(",", "")).quantize(Decimal("0.01"), ROUND_HALF_UP) * 100)


def percent_of(cents: int, percent: int) -> int:
    return (cents * percent + 50) // 100


def share_of(cents: int, share: float) -> int:
    """To the nearest cent, with the share as it was written, so that 0.8 agrees with 80 percent."""
    return int((cents * Decimal(str(share))).quantize(Decimal(1), ROUND_HALF_UP))


def format_price(cents: int, currency: str = "$") -> str:
    whole, rest = divmod(cents, 100)
    return f"{before_amount(currency)}{whole}" + (f".{rest:02}" if rest else "")


def before_amount(currency: str) -> str:
    """As in `€5` and `CHF 5`."""
    return f"{currency} " if currency[-1].isalpha() else currency


def to_dollars(cents: int | None) -> float | None:
    return None if cents is None else cents / 100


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
