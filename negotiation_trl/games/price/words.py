"""The price game for people and programs, and its reader of everyday English such as "how about 45?".

An amount is an offer only in a clause that has a word which proposes, and no word that is foreign to bargaining. So a
word that is missing here leaves a message mere talk, which binds nobody.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ...errors import InputError
from ...protocols import Row
from ...storage.formats import Record
from .. import moves
from ..game import Game
from ..numbers import in_digits
from ..phrases import CONSENT, FILLER, HANDOVER, QUALIFIES, TAKES_BACK, Clause, any_of, clauses_of, move_in
from ..rules import OTHER, Role
from ..state import State
from ..words import Words, no_deal_in_words, offer_line, without_terms
from .catalog.prices import PriceReader
from .display import money
from .money import format_price, in_dollars, parse_cents, to_dollars
from .moves import OFFER, Action, View
from .percent import Percent

_NO_LIMIT = {"budget": 10**12, "cost": 0.01}  # in dollars


class PriceWords(Words):
    def hear(self, state: State, text: str) -> moves.Action | None:
        view = state.view()
        clauses = clauses_of(in_digits(in_dollars(text, view.currency).lower()))
        offers = _offers_in(clauses, view, state.scenario.title)
        if prices := {each.cents for each in offers} - {view.other_offer}:
            own = [each for each in offers if each.cents in prices]
            is_plain = len(prices) == 1 and not _is_qualified(own, clauses, view)
            return Action(OFFER[view.role], prices.pop(), view.currency) if is_plain else None
        marked = [replace(each, text=_with_their_price_marked(each.text, view)) for each in clauses]
        move = move_in(marked, [marked[each.at] for each in offers])
        return without_terms(state, move) if move else None

    def from_data(self, state: State, offer: Any) -> str:
        return offer_line(state, offer if isinstance(offer, str) else money(state, _cents("offer", offer)))

    def one_sided(self, row: Row, role: Role, limit: Any) -> Row:
        """The other side's limit is unknown, so it has none here."""
        if "issues" in row and "list_price" not in row:
            return row  # which the game refuses, with the fix
        return {**row, **_NO_LIMIT, "budget" if role == "buyer" else "cost": to_dollars(_cents("limit", limit))}

    def to_data(self, state: State, terms: int) -> float | None:
        return to_dollars(terms)

    def spoken(self, state: State, action: moves.Action) -> str:
        return money(state, action.terms)

    def outlook(self, state: State, action: moves.Action) -> str:
        view, terms, price = state.view(state.rules.role), action.terms, money(state, action.terms)
        margin = f"{money(state, abs(terms - view.limit))} {'above' if terms > view.limit else 'below'}"
        margin = "exactly" if terms == view.limit else margin
        if view.role == "buyer":
            return f"You get the product, and the seller {price}. That is {margin} your budget."
        return f"You get {price}, and the buyer the product. That is {margin} your cost."

    def control(self, state: State, name: str, values: Sequence[Any]) -> Record:
        return {"label": f"Your price ({state.game.options.currency})", "decimal": True}

    def help(self, state: State) -> str:
        return f'Name a price in {state.game.options.currency}, or say "deal", "no" or "quit".'

    def brief(self, state: State) -> str:
        view = state.view(state.rules.role)
        secret = f"{'budget' if view.role == 'buyer' else 'cost'} is {money(state, view.limit)}"
        return f"You are the {view.role}. The list price is {money(state, view.list_price)}, and your secret {secret}."

    def ending(self, state: State) -> Record:
        product, price = state.scenario, state.deal
        surplus = product.budget - product.cost
        secrets = f"The budget was {money(state, product.budget)} and the cost {money(state, product.cost)}"
        secrets += f", so there was {money(state, surplus)} to share." if surplus >= 0 else ", so no deal was possible."
        if price is None:
            return {"lines": [no_deal_in_words(state), secrets], "gains": None}
        gains = dict(zip(OTHER, [product.budget - price, price - product.cost], strict=True))
        shares = [
            f"The {role} got {money(state, gain)}" + (f" ({gain / surplus:.0%})." if surplus else ".")
            for role, gain in gains.items()
        ]
        lines = [f"A deal at {money(state, price)}.", secrets, " ".join(shares)]
        return {"lines": lines, "gains": {role: to_dollars(gain) for role, gain in gains.items()}}

    def spelling(self, game: Game) -> str:
        return f"{super().spelling(game)} {format_price(500, game.options.currency)}"

    def in_percent(self, view: View) -> Percent:
        return Percent(view)


def _cents(name: str, given: object) -> int:
    if given is None:
        raise InputError(f"`{name}` is missing. Give it as a price, such as 80.")
    return PriceReader().required(name, given)


# Below, `#` stands for a clause's amount.
_AMOUNT = re.compile(
    r"(?P<before>(?:us ?)?\$ ?|\busd ?)?(?P<digits>(?:[1-9]\d{0,2}(?:,\d{3})+|\d+)(?:\.\d\d?)?)(?!\d)(?P<k> ?k\b)?"
    r"(?P<after> ?(?:\$|(?:dollars?|bucks|usd)\b))?"
)
_PROPOSES = any_of("""
    (how|what) about | what if | why not | what do you say | how is | do | pay | offer(ing)? | give | take | accept
    bid | go | come | meet | make | call | say | said | try | settle | agree | manage | stretch | spend | afford
    consider | sell(ing)? | buy | have | got | get | want | need | ask(ing)? | looking | thinking | hoping | propose
    suggest | counter | counter-?offer | start | stick(ing)? | hold(ing)? | stay(ing)? | live with | part with
    split the difference | works? | sounds? | suits? | ok | okay | alright | fine | fair | good | happy | acceptable
    reasonable | possible | doable | enough | yours | deal | sold | best | final | last | lowest | highest | least
    most | max | maximum | min | minimum | bottom line | top | firm | price | budget | limit | for you
    as (low|high) as | any chance | what would you say | like it | comfortable | be great
""")
_CHANGES = any_of("drop | lower | raise | reduce | increase | bring | knock | bump | move | up | down")
_AROUND_AN_AMOUNT = any_of(f"""
    {FILLER} | no(?= #) | sorry | maybe | perhaps | about | around | like | say | only | (in )?cash | flat | even
    total | tops | obo | ono | instead | though | today | tonight | tomorrow | right now | all in | delivered | shipped
    for it | it is$ | (via|by|with) (paypal|venmo|card|(bank )?transfer) | (by|on) [a-z]+day
""")
_JOINS = any_of(r"""
    i | we | you | me | us | my | our | it | that | this | here | there | the | an? | is | are | am | be | would | will
    can | could | shall | might | does | how | let | to | for | at | with | on(?=\s#|\sit) | of | all | any way | think
    still | really | probably | possibly | actually | happily | gladly | rather | prefer | love | willing | able
    prepared | ready | open | interested | very | absolute | new(?=\soffer|\sprice) | halfway | in the middle | seems?
    something | closer | more like | collect
""")
_KNOWN = re.compile(rf"(?<![^ ])(?:{_PROPOSES}|{_CHANGES}|{_AROUND_AN_AMOUNT}|{_JOINS}|#)(?![^ ])")
_BARE = re.compile(f"(?:{_AROUND_AN_AMOUNT} )*#(?: {_AROUND_AN_AMOUNT})*")
_IDIOMS = re.compile(  # which change nothing
    any_of(r"""
    \bor (no deal|nothing|(best|nearest) offer|forget it|i (will )?(walk|leave|quit)( away)?|i am (out|leaving))$
    \btake it or leave it | (?<=\bi )was(?=\sthinking|\shoping) | (?<=\boffer): | (?<=\bprice):
    (?<=[\d$]) not \$?[\d.,]+$
    ^if (?=you (can |could |will |would )?(do|take|accept|go|come|make|give|pay|drop|lower|meet)\b.*\d)
    \b(with free|including|incl) (shipping|delivery|postage) | \b(shipping|delivery|postage) included
    ^if (that|it|this) (works|suits|helps|is (ok|okay|alright|still available))( (for |with )?you)?$
    ^if you (like|want|are interested)$
    ^if (i|you) (can )?(pay|buy|take|collect)( (it|in|cash|today|tonight|tomorrow|now))+$
""")
)
_GIVE = any_of("go(ing)? | pay(ing)? | take | taking | do | accept | offer | afford | spend | sell it for")
_WILL_NOT = rf"(?:(?:i|we) (?:\w+ ){{1,2}}not {_GIVE}|not?|nothing)"
_PAST = {"buyer": "above|over|past|beyond|(?:more|higher) than", "seller": "below|under|(?:less|lower) than"}
_UP_TO = {
    role: re.compile(rf"^(?:\w+ )?{_WILL_NOT} (?:any(?:thing)? |a penny )?(?:{past}) ") for role, past in _PAST.items()
}
# In known words, and yet about their price, a price elsewhere, or a change of the price.
_ABOUT_ANOTHER_PRICE = re.compile(
    any_of(rf"""
    \byou (\w+ )?(want|need|ask|asking|offering|selling|said|think i)\b | ^(so )?you (say|are)\b | \bthe #
    \b(best|lowest|highest|least|most|all)( \w+)? you\b | ^(is|are) (it|that|this|the price)( \w+)? #
    \bis # the\b | \b(i|we) (can |could )?(get|got) (it|#) for\b(?<!can i get it for)(?<!could i get it for)
    ^(i|we) (can|could) buy\b | ^(do|would|will) (i|we) (pay|have|need|get)\b
    ^(does|will|can|could|would) (it|this|that) (?!be|work|help) | \b(friend|mate|man) (would|will|can|could|is)\b
    # to (?!me\b|you\b|us\b)
    ^(?!.*\bto (\w+ )?#).*\b{_CHANGES}\b | \bhow (can|could|would|will|do) (i|we|you)\b
""")
)
_OF_MONEY = re.compile(
    r"\b(?:pay|offer|bid|accept|give you|you take|price|cash|budget|it (?:go )?for|halfway|middle)\b"
)
_COUNTS: Mapping[Role, re.Pattern[str]] = {
    "buyer": re.compile(
        r"^(?!.*\byou\b|take #$).*\b(?:take|get|buy|need|want|would like|(?:i|we|to) have) #"
        r"|\byou (?:have|got|sell)(?: me)? #"
    ),
    "seller": re.compile(r"\b(?:have|got|sell|sell you|give you) #|\byou (?:take|buy|get) #"),
}
_AT_A_TIME = re.compile(
    r"(?<!halfway )(?<!middle )(?<!deal )(?<!settle )(?<!firm )\b(?:at|around) (?:about |around )?#"
)
_OF_TIME = re.compile(
    r"\b(?:today|tonight|tomorrow|(?:mon|tues|wednes|thurs|fri|satur|sun)day|weekend|morning|afternoon|evening|time|when"
    r"|free|busy|jan|feb|mar|apr|may|jun|jul|aug|sept?|oct|nov|dec|\w+uary|march|april|june|july|august|\w+ber)\b"
)
_OF_COSTS = re.compile(r"\b(?:paid|costs?|bought|worth|retail\w*|list\w*|new|was|spent)\b")
_OF_CHARGES = re.compile(r"\b(?:ship\w*|deliver\w*|postage|tax|fees?)\b")
LAST_DAY, DOZEN = 31_00, 12_00  # as cents: up to these a number may be a date or an hour, and a count


@dataclass(frozen=True)
class _Offer:
    at: int  # which clause
    cents: int
    is_bare: bool  # with no word that proposes


def _offers_in(clauses: Sequence[Clause], view: View, title: str) -> list[_Offer]:
    names = "|".join([*map(re.escape, re.findall(r"\w+", title.lower())[:40]), "item", "thing", "one"])
    product = re.compile(rf"\b(?:the|this|that|your|my)(?: (?:{names})\b)+")
    offers = []
    for at, clause in enumerate(clauses):
        text = product.sub("it", _without_idioms(clause.text))
        text = text if clause.asks else _UP_TO[view.role].sub("my limit is ", text)
        if len(amounts := list(_AMOUNT.finditer(text))) != 1:
            continue
        (amount,) = amounts
        words = " ".join(f"{text[: amount.start()]} # {text[amount.end() :]}".split())
        cents, is_bare = _cents_in(amount), bool(_BARE.fullmatch(words))
        proposes = is_bare or re.search(rf"\b(?:{_PROPOSES}|{_CHANGES})\b", words)
        if not cents or not proposes or _KNOWN.sub("", words).strip() or _ABOUT_ANOTHER_PRICE.search(words):
            continue
        if amount["before"] or amount["after"] or not _may_be_no_money(words, cents, clauses, view):
            offers.append(_Offer(at, cents, is_bare))
    return offers


def _without_idioms(text: str) -> str:
    return _IDIOMS.sub("", re.sub(r"\bpick(?: it)? ?up\b", "collect", text)).strip()


def _cents_in(amount: re.Match[str]) -> int:
    return (parse_cents(amount["digits"]) or 0) * (1000 if amount["k"] else 1)


def _with_their_price_marked(text: str, view: View) -> str:
    return _AMOUNT.sub(lambda amount: "#" if _cents_in(amount) == view.other_offer else amount[0], text)


def _may_be_no_money(words: str, cents: int, clauses: Sequence[Clause], view: View) -> bool:
    """A number with no currency may be a count, a time of day, a date, a year, or the answer to some question."""
    if _COUNTS[view.role].search(words) or (
        cents <= DOZEN and re.search(r"(?<!you )\b(?:take|need|want|like) #", words)
    ):
        return True
    of_time = any(_OF_TIME.search(each.text) or HANDOVER.search(each.text) for each in clauses)
    if _AT_A_TIME.search(words) and (cents <= LAST_DAY or of_time):
        return True
    if _OF_MONEY.search(words) or cents == view.other_offer:
        return False
    if cents <= LAST_DAY and (of_time or cents < view.list_price / 5 or cents % 100 in (15, 30, 45)):
        return True
    gives_too_much = view.other_offer and (cents > view.other_offer) == (view.role == "buyer")
    return bool(gives_too_much or not view.list_price / 20 <= cents <= 3 * view.list_price)


def _is_qualified(offers: Sequence[_Offer], clauses: Sequence[Clause], view: View) -> bool:
    """What surrounds an offer may add to its price, set a condition, take it back, or show it to be an echo."""
    last, offering = offers[-1], {each.at for each in offers}
    for at, clause in enumerate(clauses):
        text = _with_their_price_marked(_without_idioms(clause.text), view)
        if at in offering or not text or clause.is_harmless or CONSENT.fullmatch(text):
            continue
        if QUALIFIES.search(text) or (_OF_CHARGES.search(text) and _AMOUNT.search(text) and "days" not in text):
            return True
        if at > last.at and TAKES_BACK.search(text):
            return True
        if last.is_bare and at == last.at - 1:  # it may complete what went before
            asks = (clause.asks or text.startswith(("what", "how"))) and text != "#" and "available" not in text
            if (
                asks
                or _OF_COSTS.search(text)
                or _OF_CHARGES.search(text)
                or re.search(r"(?<!not )\b\d+(?:st|nd|rd|th)?$", text)
            ):
                return True
        if last.is_bare and at > last.at and clauses[last.at].asks and not HANDOVER.search(text):
            return True
    return False
