"""Finds the numbers in a text: in any digits and notation, and in English or Chinese words."""

import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass

_ONES = "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen"
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_VALUES = {word: value for value, word in enumerate(f"{_ONES} seventeen eighteen nineteen".split())}
_VALUES |= {word: 10 * value for value, word in enumerate(_TENS.split(), 2)}

_ENGLISH = "|".join([*_VALUES, "hundred", "thousand", "grand", "million"])
_IN_WORDS = re.compile(
    rf"\b(?:{_ENGLISH})\b(?:(?: and |[ -])(?:{_ENGLISH})\b){{0,12}}|[零一二三四五六七八九两十百千万萬]{{1,12}}"
)
_IN_DIGITS = re.compile(
    r"\d{1,20}(?:[.,'\u2019\u066b\u066c]\d{1,20}| \d{3}(?!\d)){0,6}"
    r"(?: ?(?:(?:hundred|thousand|grand|k|million|m)\b|[十百千万萬]))?"
)
_BELOW_100 = rf"(?:(?:{_TENS.replace(' ', '|')})[ -](?:{'|'.join([*_VALUES][1:10])})|{'|'.join(_VALUES)})\b"
_WELL_FORMED = re.compile(
    rf"\b(?:(?:a|{_BELOW_100}) (?:hundred|thousand|grand)\b(?: {_BELOW_100} hundred)?(?:(?: and)? {_BELOW_100})?"
    rf"|(?!one\b){_BELOW_100})"
)

_CURRENCY = r"(?:usd|eur|gbp|dollars?|bucks?|euros?|pounds?|quid|美元|元|块)"
_MONEY_BEFORE = re.compile(rf"(?:[$€£¥₹]|{_CURRENCY}) ?$")
_MONEY_AFTER = re.compile(rf" ?(?:[$€£¥₹]|{_CURRENCY})")
_MEASURE = re.compile(
    r"[ -]?(?:%|(?:percent|(?:second|minute|hour|day|week|month|year|yr|time|turn|star|watt|volt|mile|piece|pack)s?"
    r"|inch(?:es)?|feet|foot|[kmgt]b|[kmg]?hz|[cm]m|kg|lbs?|oz|ml|mah|[wvp]|[ap]m|st|nd|rd|th)\b|[个件次年月天])"
)
_PLURAL = re.compile(
    r" (?:[a-z]+ )?(?!(?:works|sounds|seems|looks|suits|tops|plus|less|this|yours|perhaps|was)\b)[a-z]{2,}s\b"
)
_FEW = re.compile("|".join([r"\d|1[0-2]", *[*_VALUES][:13]]))  # a larger number before a plural may well be a price


@dataclass(frozen=True)
class Number:
    may_be_money: bool  # and is no count or measure, as in `2 bulbs` and `3 days`


def numbers_in(text: str) -> Iterator[Number]:
    visible = (char for char in unicodedata.normalize("NFKC", text) if unicodedata.category(char) != "Cf")
    text = re.sub(r"[*`\\]|<3(?![\d.,]?\d)", "", "".join(visible).casefold())  # Markdown, and a heart
    for found in _IN_DIGITS.finditer(text):
        yield _number(text, found)
    for found in _IN_WORDS.finditer(text):
        is_a_pronoun = found[0] in ("one", "一", "grand") and not _MONEY_AFTER.match(text, found.end())
        if not is_a_pronoun and not re.search(r"\d ?$", text[max(found.start() - 2, 0) : found.start()]):
            yield _number(text, found)


def _number(text: str, found: re.Match[str]) -> Number:
    before, after = text[max(found.start() - 8, 0) : found.start()], text[found.end() : found.end() + 40]
    counts_things = _MEASURE.match(after) or (_FEW.fullmatch(found[0]) and _PLURAL.match(after))
    return Number(bool(_MONEY_BEFORE.search(before) or _MONEY_AFTER.match(after) or not counts_things))


def in_digits(text: str) -> str:
    """`seventy-five` as `75`. `five thirty` stays two numbers, and `one` a word."""
    return _WELL_FORMED.sub(lambda found: str(_value(found[0])), text)


def _value(spelled: str) -> int:
    thousands = rest = 0
    for word in re.findall(r"\w+", spelled):
        if word in ("thousand", "grand"):
            thousands, rest = rest or 1, 0
        else:
            rest = (rest or 1) * 100 if word == "hundred" else rest + _VALUES.get(word, 0)
    return 1000 * thousands + rest
