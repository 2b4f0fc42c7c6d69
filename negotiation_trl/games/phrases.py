"""The English with which people accept, refuse, withdraw and leave.

A move counts only among words that are known not to change its sense. So a phrase that is missing here is mere talk,
which binds nobody. Each pattern is for one clause, in lower case.
"""

import re
import unicodedata
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from .moves import Move


def any_of(phrases: str) -> str:
    """A pattern for any of them. Line ends and spaced bars part them, and `(a|b)` is a choice within one."""
    return "(?:{})".format("|".join(re.split(r" \| |\s*\n\s*", phrases.strip())))


_SHORT_FORMS = {
    r"[👍🤝🙂😊😀😃✅🙏\ufe0f\U0001f3fb-\U0001f3ff]|[:;]-?\)": " ",
    r"\b(?:can'?t|cannot)\b": "can not",
    r"\bwon'?t\b": "will not",
    r"\b(do|does|did|is|are|would|could|should)n'?t\b": r"\1 not",
    r"\bill\b": "i will",
    r"\bi'?m\b": "i am",
    r"\b(it|that|here|what|how)'?s\b": r"\1 is",
    r"\blet'?s\b": "let us",
    r"'ll\b": " will",
    r"'d\b": " would",
    r"'ve\b": " have",
    r"'re\b": " are",
    r"\bu\b": "you",
    r"\bya\b": "you",
    r"\b(?:how ?bout|how is about|how abt)\b": "how about",
    r"\bgimme\b": "give me",
}
_BETWEEN_CLAUSES = re.compile(
    r"([;!?]+|[.,…]+(?!\d)|(?<!\d)(?:,|\.(?<=[a-z]\.))|\s[-\u2013\u2014]+\s(?![$\d])|(?<!\d)\s-\s|\u2014|[\n()]"
    r"|\b(?:but|because|since|so(?= i\b| we\b| how\b| \$?\d)|and(?! \$?\d))\b"
    r"|(?<!what )\b(?=if\b)|(?<=\d) (?=(?:(?:can|could|would|will) you|how about)\b))"
)

_YES = any_of("ok | okay | okey | k | yes | yeah | yep | yup | sure | fine | alright | all right | very well")
FILLER = any_of(f"""
    {_YES} | well | so | then | hm+ | uh+ | um+ | oh | ah | (hey|hi|hello)( there)? | look | listen | honestly | just
    please | now | (i will )?tell you what | i (guess|suppose) | in that case | great | good | cool | perfect | awesome
    excellent | mate | man | (my )?friend | thanks | thank you | go on
""")
_POLITE = any_of("""
    no (problem|problems|worries|prob) | not a problem | why not | thanks (a lot|anyway|for (the offer|your time))
    thank you ((very|so) much|anyway|for your time) | cheers | (good)?bye | let me know | good luck | you win
    pleasure doing business( with you)? | have a (nice|good|great) (day|one) | see you( soon| then| later)?
    (i )?can not say no( to that)? | you drive a hard bargain | that is fair | fair enough | enjoy( it)?
""")
_HARMLESS = re.compile(f"(?:(?:{FILLER}|{_POLITE})(?: |$))*")

_DEAL = any_of("""
    (it is|that is|(we|you) (have|have got|got)) (yourself )?a deal | deal | done | sold | agreed? | accept(ed)?
    (i|we) (will )?(agree|accept)( to)?( it| that| (the|your) (offer|price|deal))? | offer accepted | it is yours
    ((i|we) will )?(take|buy) it | (i|we) will take (that|(the|your) (deal|offer)) | you can have it
    (i|we) can do that | let us do (it|that|this) | ((that|it) )?sounds (good|great|fair)( to me)? | that works
    ((that|it) )?works for (me|us) | ((that|it) is )?fine (by|with) me | that is fine | sounds like a deal
""")
CONSENT = re.compile(f"(?:(?:{FILLER}|{_POLITE}) )*{_DEAL}(?: (?:{_DEAL}|then|thanks|thank you))*")
_BARE_YES = re.compile(f"(?:(?:oh|well|ah|hm+) )?(?!(?:yeah|sure) (?:sure|yeah|ok)){_YES}(?: {_YES}| then| please)*")
_TOO = any_of("much | high | low | expensive | steep | little | pricey")
_NO = any_of(f"""
    no | nope | nah | no (deal|way|chance|can do) | not (a chance|at that price|good enough|enough) | (i )?pass
    (i|we) (will |must |have to )?(decline|reject|refuse|pass)( it| that| (the|your) offer)? | reject(ed)? | declined?
    ((that|it|#|your (offer|price)) is )?((still|way|far|much|just|a (bit|little)) )*too {_TOO}( for me)?
    (i|we) (can|will) not (do|accept|afford|pay|take|agree to) (that|it|#|that (much|price)|your offer)
    (that|#) (does|will) not work( for me)?
""")
_REFUSAL = re.compile(f"(?:(?:{FILLER}|sorry|no) )*{_NO}(?: (?:thanks|thank you|sorry))?")
_LEAVE = "(?:(?:i am|i will|i) )?(?:quit|(?:good)?bye|walk(?:ing)? away|leav(?:e|ing)|forget it|give up)"
_NO_INTEREST = "i am out|(?:i am )?(?:not|no longer) interested(?: any ?more)?|i will (?:look|go|buy) elsewhere"
_LEAVING = re.compile(f"(?:{FILLER} )*(?:{_LEAVE}|{_NO_INTEREST})")
_WITHDRAWAL = re.compile(
    f"(?:(?:{FILLER}|actually) )*(?:i|we) (?:am |are |have to |must |want to |would like to )?"
    "(?:(?:withdraw(?:ing)?|retract(?:ing)?|cancel|take back) (?:my|our|that|the) (?:last )?(?:offer|bid)"
    "|take (?:that|it|my offer) back)"
)

HANDOVER = re.compile(r"\b(?:pick(?:ing)?( it)? ?up|collect|come (?:by|over|round|get)|address|see you|cash)\b")
QUALIFIES = re.compile(
    r"\b(?:if|unless|provided|as long as|plus|extra|on top|each|apiece|per|excluding|without|deposit|upfront)\b"
    r"|\bthe rest\b|\+"
)
TAKES_BACK = re.compile(
    r"\b(?:kidding|joking|jk|joke|wait|scratch that|never mind|forget|lol|ha(?:ha)+|dreams?|yeah right|you wish"
    r"|serious(?:ly)?|crazy|insane|ridiculous|no way|actually)\b|^(?:or\b|no$|nope$|nah$|never$)|\bnot$"
)
_UNDECIDED = re.compile(
    rf"^(?:{FILLER} )*(?:how|what|why|can|could|would|will|is|does|shall|if|only)\b"
    r"|\b(?:might|maybe|perhaps|probably|possibly|consider)\b"
)


@dataclass(frozen=True)
class Clause:
    text: str
    asks: bool

    @property
    def is_harmless(self) -> bool:
        return bool(_HARMLESS.fullmatch(self.text))


def clauses_of(text: str) -> list[Clause]:
    text = unicodedata.normalize("NFKC", text.replace("\u2019", "'")).lower()
    for short, long in _SHORT_FORMS.items():
        text = re.sub(short, long, text)
    pieces = [*_BETWEEN_CLAUSES.split(text), ""]
    found = (
        Clause(" ".join(each.split()).strip("* "), "?" in mark)
        for each, mark in zip(pieces[::2], pieces[1::2], strict=True)
    )
    return [clause for clause in found if clause.text]


def move_in(clauses: Sequence[Clause], echoing: Collection[Clause] = ()) -> Move | None:
    """Consent, leaving or a refusal. `echoing` are the clauses that offer just what the other side has offered."""
    if _consents([each for each in clauses if each not in echoing], echoing):
        return Move.DEAL
    if any(each.asks for each in clauses):
        return None
    rest = [each.text for each in clauses if not each.is_harmless and each.text != "sorry"]
    if any(_LEAVING.fullmatch(each.text) for each in clauses):
        return Move.QUIT if all(_LEAVING.fullmatch(each) or _REFUSAL.fullmatch(each) for each in rest) else None
    return Move.REJECT if rest and all(map(_REFUSAL.fullmatch, rest)) else None


def withdraws(text: str) -> bool:
    clauses = clauses_of(text)
    is_in_doubt = any(each.asks or QUALIFIES.search(each.text) for each in clauses)
    return not is_in_doubt and any(_WITHDRAWAL.fullmatch(each.text) for each in clauses)


def _consents(clauses: Sequence[Clause], echoing: Collection[Clause]) -> bool:
    if any(each.asks or _UNDECIDED.search(each.text) for each in echoing):
        return False
    agreeing = [each for each in clauses if CONSENT.fullmatch(each.text) and not each.asks]
    if echoing or agreeing:
        return all(each in agreeing or (each.is_harmless and not each.asks) or _arranges(each) for each in clauses)
    return len(clauses) in (1, 2) and all(_BARE_YES.fullmatch(each.text) and not each.asks for each in clauses)


def _arranges(clause: Clause) -> bool:
    """As in "when can I pick it up?"."""
    doubts = QUALIFIES.search(clause.text) or re.search(
        r"\$|\d\d(?<!1\d)|\b(?:not?|only|first|before|once)\b", clause.text
    )
    return bool(HANDOVER.search(clause.text) and not doubts)
