"""A model behind an OpenAI-compatible server as a player: what becomes of an episode, or the run, when it fails."""

import asyncio
import logging
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from threading import Event

from ..errors import InputError
from ..games.grammar import Frame, reply_grammar
from ..games.thinking import defuse
from ..protocols import ContextFull, Interruption, Message, Reply, Request, Unavailable, derive_seed, strip_thinking
from ..storage.formats import Record
from ..terminal import say_once
from .endpoint import Completion, Endpoint, HostError
from .outages import OUTAGE_TIMEOUT, WAITS, Fault, Patience
from .spec import PlayerSpec

logger = logging.getLogger(__name__)

CONCURRENCY = 16
REASONING_ROOM = 25_000  # tokens; what OpenAI's guide to reasoning models advises to start with
HOPELESS = 32  # failed or cut-off requests that stop a run, if none has succeeded yet
_GREETING = Request((Message("user", "Say hello."),), seed=0, draw=0)


class RemotePlayer:
    """Building one checks that the server answers and takes the key."""

    waits = True

    def __init__(self, spec: PlayerSpec, temperature: float, max_tokens: int, is_opponent: bool = False) -> None:
        self._endpoint = endpoint = Endpoint(spec)
        self.url, self.usage = endpoint.url, endpoint.usage
        fields = {"temperature": temperature, **(spec.extra_body or {})}
        self.fields = RequestFields(endpoint, fields, max_tokens, may_grow=spec.max_tokens is None)
        self._patience = Patience(self.url, OUTAGE_TIMEOUT if spec.outage_timeout is None else spec.outage_timeout)
        # Threads, since the asynchronous client's connections would not outlive one rollout's event loop.
        self._threads = ThreadPoolExecutor(spec.concurrency or CONCURRENCY)
        self._answered: Request | None = None  # the latest request that got a reply
        self._must_finish = is_opponent  # until one reply has ended in time. The scored side may be cut off
        self._unscored = self._cut_off = 0
        self._reported: set[str] = set()
        self.model = str(spec.name).partition("#")[2]
        self._connect()

    async def reply(self, request: Request) -> Reply:
        abandoned = Event()
        insist = partial(self._patience.insist, partial(self._try, request), self._still_works, abandoned)
        try:
            reply = await asyncio.get_running_loop().run_in_executor(self._threads, insist)
        except Unavailable as error:
            self._note_unscored(str(error))
            raise
        finally:
            abandoned.set()
        self._note_length(reply)
        return reply

    def try_out(self, request: Request) -> Reply:
        """One reply, without waiting out an outage. Any failure is an `InputError`."""
        try:
            return self._patience.first_contact(partial(self._try, request))
        except Interruption as error:
            raise InputError(f"{self.url} gave no reply ({str(error) or 'the prompt is too long'}).") from None

    def _send(self, request: Request) -> Reply:
        required: Record = {"model": self.model, "messages": list(map(_as_sent, request.messages))}
        if request.legal:  # vLLM's field
            required["structured_outputs"] = {"grammar": reply_grammar(request.legal, self.fields.max_tokens, Frame())}
        return self.fields.send(required, derive_seed(request.seed, request.draw) % 2**31)

    def _try(self, request: Request) -> Reply:
        try:
            reply = self._send(request)
        except HostError as error:
            raise self._meaning(error) from None
        self._answered = request
        return reply

    def _meaning(self, error: HostError) -> Exception:
        said, proven = self._endpoint.quote(error), self._answered is not None
        match error.kind:
            case "busy":
                return Fault(said, strikes=None, retry_after=error.retry_after)
            case "passing":
                return Fault(said, retry_after=error.retry_after)
            case "moderation":
                return Unavailable(f"moderation, {said}")
            case "credit":
                return InputError(
                    f"{self.url} says that the account is out of credit ({said}). Add some, or raise its limit."
                )
            case "key" if error.status == 403 and self._still_works():
                return Unavailable("HTTP 403, for this request alone")
            case "key":
                return self._endpoint.key_refused(error.status)
            case "not_found" if proven or WAITS.resuming:  # as a proxy answers while its server restarts
                return Fault(said)
            case "not_found":
                return InputError(f"{self.url} answered {said}. Check the URL and its #MODEL.")
        return Fault(said, strikes=2) if proven else Unavailable(said)

    def _still_works(self) -> bool:
        if self._answered is None:
            return False
        try:
            self._send(self._answered)
        except (HostError, Fault, Interruption):
            return False
        return True

    def _note_unscored(self, reason: str) -> None:
        self._unscored += 1
        if self._answered is None and self._unscored >= HOPELESS:
            raise InputError(f"{self.url} failed {HOPELESS} requests in a row, last with {reason}.") from None
        if reason[:12] not in self._reported:
            self._reported.add(reason[:12])
            logger.warning(f"{self.url} will not take a request, so an episode is unscored: {reason}")

    def _note_length(self, reply: Reply) -> None:
        self._must_finish &= reply.truncated
        self._cut_off += reply.truncated
        if self._must_finish and self._cut_off >= HOPELESS:
            raise InputError(
                f"All {self._cut_off} replies of {self.url} were cut off at {self.fields.max_tokens} tokens. Raise "
                "its `max_tokens`, of which a reasoning model needs thousands."
            )

    def _connect(self) -> None:
        """Chooses the model. A key may be allowed to chat and not to list, which only a chat can show."""
        served, refusal = self._patience.first_contact(self._list_models)
        if not self.model and len(served) != 1:
            listing = f" It lists {', '.join(served[:10])}." if served else ""
            hint = f" For its list of models, {self._endpoint.key_refused(refusal)}" if refusal else listing
            raise InputError(f"Say which model to use, as {self.url}#MODEL.{hint}")
        self.model = self.model or served[0]
        if refusal:
            self.try_out(_GREETING)

    def _list_models(self) -> tuple[list[str], int | None]:
        """With the status of a refusal of the key."""
        try:
            return self._endpoint.models(), None
        except Fault:
            if self.model and WAITS.resuming:  # the first step will wait, where status.json can say so
                return [], None
            raise
        except HostError as error:
            if error.kind in ("busy", "passing") and not self.model:
                raise self._meaning(error) from None
            return [], error.status if error.kind == "key" else None


def _as_sent(message: Message) -> dict[str, str]:
    content = strip_thinking(message.content).strip() if message.role == "assistant" else message.content
    return {"role": message.role, "content": content if message.role == "system" else defuse(content)}


@dataclass(frozen=True)
class _Fit:
    dropped: frozenset[str] = frozenset()
    limit_name: str = "max_tokens"
    room: int = 0  # for reasoning


class RequestFields:
    """The optional fields of a chat request, fitted to what one server takes.

    A change is kept only once a request has gone through with it, since an error may name a field by chance.
    """

    def __init__(self, endpoint: Endpoint, fields: Record, max_tokens: int, may_grow: bool) -> None:
        self._endpoint, self._fields, self._max_tokens, self._may_grow = endpoint, fields, max_tokens, may_grow
        self._fit = _Fit()

    @property
    def dropped(self) -> list[str]:
        return sorted(self._fit.dropped)

    @property
    def max_tokens(self) -> int:
        return self._max_tokens + self._fit.room

    def send(self, required: Record, seed: int) -> Reply:
        fit, limited = self._fit, True
        while True:
            limit = {fit.limit_name: self._max_tokens + fit.room} if limited else {}
            wanted = {"seed": seed, **limit, **self._fields}
            fields = {name: value for name, value in wanted.items() if name not in fit.dropped}
            try:
                completion = self._endpoint.complete(required | fields)
            except HostError as error:
                if error.kind == "too_long":
                    if not limited:
                        raise ContextFull from None
                    limited = False  # the prompt may fit, with less room for the reply than was asked for
                    continue
                if error.kind != "cut_off":
                    fit = _without_the_refused(fit, error, fields)
                    continue
                completion = Completion(Reply("", truncated=True), reasoned=True)
            if completion.reply.truncated and completion.reasoned and self._may_grow and limited and not fit.room:
                fit = replace(fit, room=REASONING_ROOM)
                continue
            self._keep(fit)
            return completion.reply

    def _keep(self, fit: _Fit) -> None:
        known, url = self._fit, self._endpoint.url
        renamed = fit.limit_name if fit.limit_name != "max_tokens" else known.limit_name
        self._fit = _Fit(known.dropped | fit.dropped, renamed, max(known.room, fit.room))
        for name in sorted(fit.dropped - known.dropped):
            say_once(f"{url} refuses `{name}`, so requests go without it, and the server's own default applies.")
        if fit.room > known.room:
            say_once(
                f"{url} ran out of tokens while reasoning, so its replies may now take {self.max_tokens}. "
                "Set its `max_tokens` to fix the limit."
            )


def _without_the_refused(fit: _Fit, error: HostError, fields: Record) -> _Fit:
    if error.kind == "refused" and fit.limit_name == "max_tokens" and error.blames(["max_completion_tokens"]):
        return replace(fit, limit_name="max_completion_tokens")  # OpenAI's reasoning models
    if error.kind != "refused" or not (name := error.blames(fields)):
        raise error
    return replace(fit, dropped=fit.dropped | {name})
