"""The optional fields of a chat request, fitted to what one server takes."""

from dataclasses import dataclass, replace

from ..protocols import ContextFull, Reply
from ..storage.formats import Record
from ..terminal import say_once
from .endpoint import Completion, Endpoint
from .host_errors import HostError

REASONING_ROOM = 25_000  # tokens; what OpenAI's guide to reasoning models advises to start with


@dataclass(frozen=True)
class _Fit:
    dropped: frozenset[str] = frozenset()
    limit_name: str = "max_tokens"
    room: int = 0  # for reasoning


class RequestFields:
    """A change is kept only once a request has gone through with it, since an error may name a field by chance."""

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
