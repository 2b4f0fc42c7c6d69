"""Reads the terms of a proposal, such as `food=2, water=1, delivery=14 days`. In doubt, it does not guess.

Every word must be an issue, a value, a word on whose share is meant, or a word that is known to change nothing.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache

from ...errors import InputError
from ..moves import plain
from ..rules import OTHER, Role
from .agenda import Deal, Issue, as_label

_COUNTS = {
    word: value
    for value, word in enumerate(
        ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten"]
    )
}
_COUNTS |= dict.fromkeys(["no", "none", "nothing"], 0)
_GETS = r"(?: ?'ll| ?'d| will| would| can| could)?(?: like(?: to)?)?(?: (?:get|take|keep|have|want|need|receive)s?)"
_AS_A_LABEL = r'(?="? ?[:=])'
_WORDS = {
    "own": rf"(?:i|we){_GETS}|(?:i|we)(?: ?'d| would) like|(?:you )?(?:give|leave) (?:me|us)"
    rf"|my share|(?:me|mine){_AS_A_LABEL}",
    "other": rf"(?:you|they){_GETS}|(?:(?:i|we) )?(?:give|leave|leaving|offer) you"
    rf"|your share|(?:you|yours){_AS_A_LABEL}",
    "for_own": "(?:for|to) (?:me|us|myself)",
    "for_other": "(?:for|to) (?:you|them)",
    "side": rf"(?:the )?(?:buyer|seller)(?:{_GETS}|{_AS_A_LABEL})",
    "rest": "the rest|everything else",
    "value": rf"(?:all (?:the )?)?x?\d{{1,9}}x?(?:(?: ?/ ?| (?:out )?of (?:the )?)\d{{1,9}})?"
    rf"|all|half|{'|'.join(_COUNTS)}",
    "break": "and|plus",
    "filler": r"(?:i )?(?:propose|suggest)|(?:how|what) about|the|an?|of|with|in|is|x|please|ok(?:ay)?|then|that|so"
    r"|units?|packages?|packs?|items?",
}
_CURRENCIES = [r"\$|usd|dollars?", r"€|eur(?:os?)?", r"£|gbp", r"¥|jpy|yen"]
# Not `1.050`, which may mean thousands.
_DIGITS = r"(?:[1-9]\d{0,2}(?:,\d{3}){1,3}|\d{1,10}|(?=\.\d))(?:\.\d{1,2}|\.\d{4,6})?(?![.,]?\d)"
_MARKS = r"(?P<equals>[=:]|-+>|→|(?<= )-(?= ))|(?P<mark>[,;&+|()\[\]{}])|(?P<space>[\s\"'×]|[.!?](?!\d))"


@dataclass
class _Term:
    issue: int
    choice: int  # as its side sees it
    is_own: bool | None  # None as long as no word has said whose share it is


def read_terms(text: str, issues: Sequence[Issue], role: Role) -> Deal:
    """Counts are the speaker's own shares, unless it says otherwise. The `InputError` says what to write instead."""
    reader = _Reader(tuple(issues))
    for kind, word in [*_tokens(_plain_numbers(normalized(text), issues), reader.issues, role), ("break", "")]:
        reader.take(kind, word)
    chosen: dict[int, int] = {}
    for term in reader.terms:
        issue = issues[term.issue]
        if issue.units and term.is_own is None and any(each.is_own is False for each in reader.terms):
            raise InputError(f"Whose share of {issue.name} is that? Say what you get.")
        choice = issue.as_seen_by(OTHER[role] if term.is_own is False else role, term.choice)
        if chosen.setdefault(term.issue, choice) != choice:
            raise InputError(f"That settles {issue.name} in two ways. Name it once.")
    if missing := [issue.name for at, issue in enumerate(issues) if at not in chosen]:
        raise InputError(f"That leaves out {', '.join(missing)}. A proposal settles every issue.")
    return tuple(chosen[at] for at in range(len(issues)))


def _plain_numbers(text: str, issues: Sequence[Issue]) -> str:
    """Beside the name of a range, `$1,050.00` and `1050 dollars` are `1050`."""

    def label(found: re.Match[str]) -> str:
        number = as_label(float(found["digits"].replace(",", "")) * (-1 if found["minus"] or found["inner"] else 1))
        return f"{found['name']}={number}"

    for name, span in ((each.name, each.span) for each in issues if each.span):
        unit = normalized(span.unit)
        marks = next((each for each in _CURRENCIES if re.fullmatch(each, unit)), None)
        mark = f"(?:{marks or (re.escape(unit.removesuffix('s')) + 's?' if unit else '|'.join(_CURRENCIES))})"
        number = rf"(?P<minus>[-\u2212])?(?:{mark} ?)?(?P<inner>[-\u2212])?(?P<digits>{_DIGITS})(?: ?{mark}(?![a-z]))?"
        named = f"(?P<name>{_whole(normalized(name))})"
        text = re.sub(rf'{named}"?(?: ?(?:[=:]|is|of|at|in) ?| )"?{number}', label, text)
        text = re.sub(rf"(?:^ ?|(?<=[,;] )|(?<=and )){number} {named}(?= ?(?:[,;.]|and|$))", label, text)
    return text


def mentions_terms(text: str, issues: Sequence[Issue]) -> bool:
    return bool(_vocabulary(tuple(issues)).names_alone.search(normalized(text)))


def normalized(text: str) -> str:
    return re.sub(r"(?<=[^\W_])(?:_|-(?=[^\W\d]))", " ", plain(text).casefold())


@dataclass(frozen=True)
class _Vocabulary:
    names: dict[str, int]
    options: list[dict[str, int]]  # for each issue
    tokens: re.Pattern[str]
    names_alone: re.Pattern[str]


@lru_cache(maxsize=1024)
def _vocabulary(issues: tuple[Issue, ...]) -> _Vocabulary:
    names, options = _spellings([issue.name for issue in issues]), [_spellings(issue.options) for issue in issues]
    known = sorted({*names, *(label for each in options for label in each)} - {""}, key=len, reverse=True)
    words = "|".join(f"(?P<{kind}>(?:{pattern})(?![a-z0-9]))" for kind, pattern in _WORDS.items())
    tokens = re.compile(rf"(?P<known>{'|'.join(map(_whole, known))})|{words}|{_MARKS}|(?P<unknown>\w+|.)")
    return _Vocabulary(names, options, tokens, re.compile("|".join(map(_whole, names))))


def _whole(label: str) -> str:
    """Not as a part of a longer word or number. Scripts without spaces have no such bounds."""
    is_word = label[-1:].isascii() and label[-1:].isalnum()
    return "(?<![a-z0-9])" * label[:1].isalnum() + re.escape(label) + r"(?![a-z0-9]|[.,]\d{3}|\.\d)" * is_word


def _spellings(labels: Sequence[str]) -> dict[str, int]:
    """Each as it is written, and in the singular or plural where that is no other's."""
    exact = {normalized(label): at for at, label in enumerate(labels)}
    forms = (
        (form, at)
        for label, at in exact.items()
        if re.search("[a-z]{3}$", label)
        for form in (f"{label}s", f"{label}es", label.removesuffix("s"), re.sub("(?<=[sxh])es$", "", label))
    )
    return dict(forms) | exact


def _tokens(text: str, issues: tuple[Issue, ...], role: Role) -> Iterator[tuple[str, str]]:
    vocabulary, named, assigned = _vocabulary(issues), None, False
    for found in vocabulary.tokens.finditer(text):
        kind, word = str(found.lastgroup), found[0]
        if kind == "unknown":
            raise InputError(f"{word[:40]!r} is no issue here, and no choice for one.")
        if kind == "known":  # an option may be called what an issue is
            is_its_option = assigned and named is not None and word in vocabulary.options[named]
            kind = "name" if word in vocabulary.names and not is_its_option else "value"
        if kind in ("space", "filler", "equals"):
            assigned |= kind == "equals"
            continue
        named, assigned = vocabulary.names[word] if kind == "name" else None, False
        yield {"side": "own" if role in word else "other", "mark": "break"}.get(kind, kind), word


@dataclass
class _Reader:
    """Pairs each name with the value beside it."""

    issues: tuple[Issue, ...]
    terms: list[_Term] = field(default_factory=list)
    _waiting: tuple[str, str] | None = None
    _is_own: bool | None = None
    _since_break: int = 0

    def take(self, kind: str, word: str) -> None:
        if kind in ("name", "value") and self._waiting and self._waiting[0] != kind:
            pair, self._waiting = dict([self._waiting, (kind, word)]), None
            self._add(_vocabulary(self.issues).names[pair["name"]], pair["value"])
            return
        self._settle_a_lone_word()
        if kind in ("name", "value"):
            self._waiting = kind, word
        elif kind in ("own", "other"):
            self._is_own = kind == "own"
        elif kind in ("for_own", "for_other"):
            self._assign(kind == "for_own")
        elif kind == "rest" and self._is_own is not False:
            raise InputError("Say how many of each you get.")
        elif kind == "break":
            self._since_break = len(self.terms)

    def _assign(self, is_own: bool) -> None:
        """`for you` may follow the shares that it is about, or lead up to them."""
        just_named = self.terms[self._since_break :]
        if any(each.is_own not in (None, is_own) for each in just_named):
            raise InputError("Whose shares are those? Say what you get.")
        for term in self.terms if just_named else []:
            term.is_own = is_own if term.is_own is None else term.is_own
        self._is_own = None if just_named else is_own

    def _settle_a_lone_word(self) -> None:
        """An option needs no issue's name if only one has it."""
        if self._waiting:
            (kind, word), self._waiting = self._waiting, None
            owners = [at for at, options in enumerate(_vocabulary(self.issues).options) if word in options]
            if len(owners) != 1 or word.isdecimal():
                raise InputError(f"Give {word!r} {'a count or an option' if kind == 'name' else 'an issue'}.")
            self._add(owners[0], word)

    def _add(self, at: int, value: str) -> None:
        issue, options = self.issues[at], _vocabulary(self.issues).options[at]
        choice = (
            _count(value, issue.units) if issue.units else options.get(value) if issue.span else _option(value, options)
        )
        if choice is None:
            allowed = f"from 0 to {issue.units}" if issue.units else f"one of {', '.join(issue.options)}"
            raise InputError(f"{issue.name} cannot be {value!r}; it must be {issue.span or allowed}.")
        self.terms.append(_Term(at, choice, self._is_own))


def _count(value: str, units: int) -> int | None:
    if value in ("all", "half"):
        return units if value == "all" else None if units % 2 else units // 2
    if value in _COUNTS:
        count, out_of = _COUNTS[value], []
    elif re.fullmatch(_WORDS["value"], value):
        count, *out_of = map(int, re.findall(r"\d+", value))
    else:
        return None
    fits = count <= units and out_of in ([], [units]) and (count == units or not value.startswith("all"))
    return count if fits else None


def _option(value: str, options: dict[str, int]) -> int | None:
    """`14` will do for `14 days`, and `500` for `$500`, where no other option has that number."""
    if value in options:
        return options[value]
    fitting = {at for label, at in options.items() if re.findall(r"\d[\d.,]*", label) == [value]}
    return fitting.pop() if len(fitting) == 1 else None
