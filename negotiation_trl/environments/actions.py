"""The default translations between a service's JSON and a model's conversation."""

import json
import re
from collections.abc import Mapping
from typing import Any

from ..games.replies import MOST_CHARS, strip_thinking
from ..storage.formats import Record
from .fields import refuse

_FENCED = re.compile(r"^ {0,3}```[\w-]*|```[ \t\r]*$", re.MULTILINE)


def json_action(reply: str) -> Record | None:
    """Return the JSON object in a reply, or None unless there is exactly one. It is the clients' default `to_action`.

    Args:
        reply: A model's text. Thinking and code fences are ignored, and so are words around the object, so long as
            they hold no brace.

    Example:
    ```python
    from negotiation_trl import json_action

    assert json_action('I will ask. {"question": "Where?"}') == {"question": "Where?"}
    assert json_action("I will ask.") is None
    ```
    """
    text = strip_thinking(reply) if len(reply) <= MOST_CHARS else ""
    if len(pieces := _FENCED.split(text)) >= 3:
        text = pieces[-2]
    try:
        action = json.loads(text[text.index("{") : text.rindex("}") + 1])
    except (ValueError, RecursionError):
        return None
    return action if is_sendable(action) else None


def is_sendable(action: object) -> bool:
    """NaN, a lone surrogate or deep nesting would make the server fail, and so spare the model its penalty."""
    try:
        json.dumps(action, allow_nan=False, ensure_ascii=False).encode()
    except (ValueError, RecursionError):
        return False
    return isinstance(action, dict) and is_shallow(action)


def is_shallow(value: object) -> bool:
    """Whether code that walks it by recursion is safe."""
    level = [value]
    for _ in range(32):
        lists = (each.values() if isinstance(each, dict) else each for each in level if isinstance(each, dict | list))
        level = [inner for each in lists for inner in each]
    return not level


def show_observation(observation: Any) -> Any:
    """Its `messages`, or else the whole of it as JSON, less what is not meant for the model."""
    if observation is None:
        refuse("observation", None, "something for the model to read, until the episode is `done`")
    if isinstance(observation, Mapping):
        if isinstance(observation.get("messages"), list):
            return observation["messages"]
        observation = {key: value for key, value in observation.items() if key not in ("metadata", "feedback")}
    return observation if isinstance(observation, str) else json.dumps(observation, ensure_ascii=False)
