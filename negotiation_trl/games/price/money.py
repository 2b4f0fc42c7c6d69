"""Money as whole cents: reading it from text and writing it back."""

import re
from decimal import ROUND_HALF_UP, Decimal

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
