"""Reads prices as catalogues spell them: with a currency, thousands marks, and a decimal point or comma."""

import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass
from decimal import Decimal

from ....errors import InputError
from ..money import parse_cents

MOST_CHARS = 60
NO_VALUE = {"", "-", "\u2013", "\u2014", "na", "n/a", "#n/a", "nan", "null", "none", "\\n"}
_SIGNS = {"$": "USD", "US$": "USD", "€": "EUR", "£": "GBP", "₹": "INR", "ZŁ": "PLN", "KČ": "CZK", "FR": "CHF"}
_SIGNS |= {"DOLLARS": "USD", "EURO": "EUR", "EUROS": "EUR", "C$": "CAD", "CA$": "CAD", "A$": "AUD", "R$": "BRL"}
_CODES = re.compile(
    "AED|ARS|AUD|BRL|CAD|CHF|CLP|CNY|COP|CZK|DKK|EGP|EUR|GBP|HKD|HUF|IDR|ILS|INR|JPY|KR|KRW|MXN|MYR|NGN|NOK|NZD|PHP"
    "|PLN|RON|RS|RUB|SAR|SEK|SGD|THB|TRY|TWD|UAH|USD|VND|ZAR"
)
_OTHER_DOLLARS = {"ARS", "AUD", "CAD", "CLP", "COP", "HKD", "MXN", "NZD", "SGD", "TWD"}
_PARTS = re.compile(r"([^\d.,]*(?:(?<=[A-Za-z])\.)?)([\d.,' ]*\d(?:[.,]-{0,2})?)(\D*)", re.ASCII)
_PLAIN = re.compile(r"\d{1,13}(?:\.\d\d?)?", re.ASCII)
_SEPARATED = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")  # by a decimal mark, or by a thousands mark
_SCIENTIFIC = re.compile(r"\d(?:[.,]\d{1,20})?[eE][-+]?\d\d?", re.ASCII)
_ONES = str.maketrans("23456789", "11111111")
_OTHER_MARK = {".": ",", ",": "."}
# By decimal mark. Thousands may also be grouped in India's way, as in 1,29,999.
_AMOUNT = {
    mark: re.compile(rf"(\d*|[1-9]\d{{0,2}}([{other}' ])(?:\d{{3}}\2|\d\d\2)*\d{{3}})(?:[{mark}](\d*)-*)?", re.ASCII)
    for mark, other in _OTHER_MARK.items()
}


def currency_of(word: str) -> str | None:
    """One name for all spellings of a currency; None if the word is none."""
    word = word.strip(" .").upper()
    is_sign = 0 < len(word) < 4 and unicodedata.category(word[-1]) == "Sc" and word[-1] != "¢"
    known = _CODES.fullmatch(word) or (is_sign and (word[:-1].isalpha() or len(word) == 1))
    return _SIGNS.get(word, word if known else None)


def decimal_marks(cells: Iterable[object]) -> set[str]:
    """Those that these prices show beyond doubt."""
    shapes = {cell.translate(_ONES) for cell in cells if isinstance(cell, str)}  # far fewer than the prices
    amounts = {parts[2] for shape in shapes if (parts := _split(shape))}
    doubtless = (amount for amount in amounts if not _SEPARATED.fullmatch(amount))
    return {marks[0] for amount in doubtless if len(marks := _marks_that_fit(amount)) == 1}


@dataclass(frozen=True)
class Formatted:
    """A number that a spreadsheet shows with a currency."""

    number: float
    currency: str

    def __str__(self) -> str:
        return str(self.number)


@dataclass
class PriceReader:
    """Reads the prices of one catalogue, which must share a currency."""

    decimal: str | None = "."  # None if it is in doubt
    stated: bool = False  # by the user, so that even three decimals are believed
    currency: str | None = "USD"

    def required(self, column: str, cell: object) -> int:
        if (cents := self.optional(column, cell)) is None:
            raise InputError(f"`{column}` is missing. Give every product one.")
        return cents

    def optional(self, column: str, cell: object) -> int | None:
        text = "" if cell is None else str(cell).strip()
        if text.lower() in NO_VALUE:
            return None
        if not (self.stated or isinstance(cell, Formatted)) and _PLAIN.fullmatch(text) and float(text):
            return round(float(text) * 100)  # the usual case, done quickly
        shown = f"`{column}` is {text[:MOST_CHARS]!r}"
        if re.search(r"^\D*[-\u2212\u2013(]\D*\d|\d-$", text[:MOST_CHARS]):
            raise InputError(f"{shown}, which is negative. Write a price above zero.")
        if isinstance(cell, Formatted):
            self.agree(cell.currency, f"{shown} in {cell.currency}")
        cents = parse_cents(text) if isinstance(cell, int | float | Decimal | Formatted) else self._read(text, shown)
        if not cents:
            raise InputError(f"{shown}. Write a price above zero, like 1299.99, $1,299.99 or 1.299,99 €.")
        return cents

    def agree(self, currency: str, shown: str) -> None:
        self.currency = self.currency or currency
        if currency != self.currency:
            raise InputError(f"{shown}, but other prices are in {self.currency}. Convert all to one currency.")

    def _read(self, text: str, shown: str) -> int | None:
        if _SCIENTIFIC.fullmatch(text):
            return parse_cents(f"{Decimal(text.replace(',', '.')):f}")
        if not (parts := _split(text)):
            return None
        amount, words = parts[2].strip(), f"{parts[1]} {parts[3]}".split()
        currencies = {currency_of(word) for word in words}
        if None in currencies:
            return None
        if "$" in words and currencies & _OTHER_DOLLARS:  # as in `$5 CAD`
            currencies.discard("USD")
        for currency in sorted(map(str, currencies)):
            self.agree(currency, shown)

        marks = [self.decimal] if self.stated and self.decimal else _marks_that_fit(amount)
        if not self.stated and _SEPARATED.fullmatch(amount):
            decimal = self.decimal or ("." if currencies & {"USD", "GBP"} else None)
            if decimal is None or decimal in amount:
                raise InputError(
                    f"{shown}, which may mean thousands or a fraction. Write it with two decimals, or name the "
                    "catalogue's `decimal` mark: point or comma."
                )
            marks = [decimal]
        if not marks or not (match := _AMOUNT[marks[0]].fullmatch(amount)):
            if self.stated and _marks_that_fit(amount):
                raise InputError(f"{shown}, but the `decimal` mark is {self.decimal!r}. Change one of them.")
            return None
        return parse_cents(f"{re.sub(r'[^0-9]', '', match[1])}.{match[3] or 0}")


def _split(text: str) -> re.Match[str] | None:
    """What stands before the amount, the amount, and what follows it."""
    if len(text := text.strip()) > MOST_CHARS:
        return None
    return _PARTS.fullmatch(" ".join(text.replace("\u2019", "'").split()))


def _marks_that_fit(amount: str) -> list[str]:
    return [mark for mark, pattern in _AMOUNT.items() if pattern.fullmatch(amount.strip())]
