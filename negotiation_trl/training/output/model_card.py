"""The README of a trained model: the recipe that made it, and its results."""

import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import yaml
from huggingface_hub import ModelCard, ModelCardData
from transformers import PreTrainedModel

from ...games.grammar import Frame, reply_grammar
from ...games.registry import GAMES, make_game
from ...games.rules import OTHER
from ...games.setup import GameSetup
from ...games.splits import Reading, short_hash
from ...players.manner import LAST_TURN, Manner
from ...storage.files import library_versions, write_text
from ...storage.formats import EVAL_METRICS, Record
from ...storage.upgrade import is_unsealed_card
from ...terminal import markdown_table, say_once
from ..plan import RunPlan

TAG = "negotiation-trl"
_SEALED = "<!-- A run replaces this card until it is edited: "
# Where a run was kept and whom it reported to are no part of its recipe.
_UNPUBLISHED = re.compile(r"hub_|push_to_hub|report_to|run_name|.*output_dir|resume_from|vllm_server|log_completions")
_LOADING = """\
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
ids = model.generate(**inputs, generation_config=GenerationConfig.from_pretrained(folder))
reply = tokenizer.decode(ids[0, inputs["input_ids"].size(1) :], skip_special_tokens=True)
"""


def write_model_card(folder: Path, card: str) -> None:
    path = folder / "README.md"
    if path.exists() and not _is_our_card(_read(path)):
        say_once(f"{path} is your own, so it stays in place of the model card.")
    else:
        write_text(path, card + _seal(card))


def _seal(card: str) -> str:
    return f"\n{_SEALED}{short_hash(card)} -->\n"


def _is_our_card(text: str) -> bool:
    """As it was written."""
    card = text.partition(f"\n{_SEALED}")[0]
    return is_unsealed_card(text) if card == text else text == card + _seal(card)


def model_card(name: str, purpose: str, model: PreTrainedModel, plan: RunPlan, steps: int, tags: Sequence[str]) -> str:
    settings = {"model_name_or_path": model.config.name_or_path} | plan.changed_record
    base = settings["model_name_or_path"]
    about = ModelCardData(
        base_model=base if _is_on_the_hub(base) else None,
        library_name="peft" if hasattr(model, "peft_config") else "transformers",
        pipeline_tag="text-generation",
        tags=[TAG, "trl", "grpo", *["sdpo"] * plan.uses_teacher, *tags],
    )
    published = {key: value for key, value in settings.items() if not _UNPUBLISHED.match(key)}
    recipe = yaml.safe_dump(_without_addresses(published))
    evaluations = list(EVAL_METRICS.read(Path(plan.output_dir)))
    results = "No held-out evaluation was run."
    if evaluations:
        header, *rows = held_out_table(evaluations[0], evaluations[-1])
        header[1:] = (f"step {log['step']}" for log in (evaluations[0], evaluations[-1]))
        results = markdown_table([header, *rows])
    versions = ", ".join(f"{library} {version}" for library, version in library_versions().items())
    return (
        f"---\n{about.to_yaml()}\n---\n\n# {_plain(name)}\n\n"
        f"Trained with negotiation-trl for {steps} steps, {purpose}.\n\n"
        f"## Results\n\n{results}\n\n## Recipe\n\nThe settings that differ from the defaults:\n\n"
        f"{_fenced('yaml', recipe)}\n\nWith {versions}.\n"
    )


def exported_card(trained: Path, name: str, base: str | None, record: Record, config: Record) -> str:
    """The card in the `trained` folder, with how to use its export. `base` is None for a whole model."""
    known: Record = {"tags": ["trl", "grpo"]}
    story = "Trained with negotiation-trl."
    if (path := trained / "README.md").is_file() and "Trained with negotiation-trl" in (text := _read(path)):
        card = ModelCard(text.partition(_SEALED)[0], ignore_metadata_errors=True)
        known, story = card.data.to_dict(), card.text[card.text.find("Trained with negotiation-trl") :].strip()
    source = base or str(known.get("base_model"))
    about = ModelCardData(
        base_model=source if _is_on_the_hub(source) else None,
        library_name="peft" if base else "transformers",
        pipeline_tag="text-generation",
        tags=[TAG, *(tag for tag in known.get("tags", []) if tag != TAG and not tag.startswith("base_model:"))],
    )
    return f"---\n{about.to_yaml()}\n---\n\n# {_plain(name)}\n\n{story}\n\n## Use\n\n{_use(base, record, config)}\n"


def _use(base: str | None, record: Record, config: Record) -> str:
    role = "seller" if config.get("role") == "seller" else "buyer"
    prompts = {key: text for key, text in (record.get("prompts") or {}).items() if key.startswith(role)}
    kind = "An adapter for the model that `adapter_config.json` names, which needs `peft`" if base else "A whole model"
    parts = [
        f"{kind}. Its chat template and `generation_config.json` hold the settings that it was trained with.",
        _fenced("python", _LOADING),
    ]
    if record.get("game") not in (None, *GAMES):
        parts += [f"It plays the {role} in `{record['game']}`. That game's own code writes what it is told."]
    elif prompts:
        game = make_game(record.get("game"), {"role": role, "currency": config.get("currency")})
        in_percent = record.get("offers_in") == "percent"
        spelling = f"{game.spelling.partition(' ')[0]} 100%" if in_percent else game.spelling
        parts += [
            f"It plays the {role}, with `max_turns` {int(config.get('max_turns', 6))}. Begin with these as the system "
            "message, unless that is empty, and the first user message, with their placeholders filled in:",
            _fenced("yaml", yaml.safe_dump(prompts, allow_unicode=True, sort_keys=False)),
            "Give it each move of the other side as a user message: `Talk: ...`, and below it `Action: ...`. An offer "
            f"begins like `{spelling}`. Only the talk and the action of its own replies are meant to be shown.",
            *_game_settings(game, record),
        ]
    if regex := record.get("regex"):
        parts += ["It was trained under a regular expression, and needs it. In vLLM:"]
        parts += [_in_vllm("regex", regex, config.get("max_completion_length"))]
    return "\n\n".join(parts)


def _game_settings(game: GameSetup, record: Record) -> Iterator[str]:
    """How to give it its `Manner` with no help from this package."""
    manner, role = Manner.of(record), game.rules.role
    if manner.offers_in == "percent":
        limit, way = ("budget", "up") if role == "buyer" else ("cost", "down")
        yield (
            f"It has never seen money (`offers_in: percent`). Write every amount that it reads, in the prompts too, as "
            f"a whole percentage of its {limit}, rounded {way}, and any `$M` as `M%`. Its own `N%` is N hundredths of "
            f"its {limit}. Round that, and show the other side no percentage, or you tell it the {limit}."
        )
    if manner.announce_last_turn:
        yield f"Before its last turn, add the line `{LAST_TURN}` to the end of the user message."
    if manner.legal_moves:
        view = game.begin(game.catalog.read("demo", Reading())[0]).view(role)
        grammar = reply_grammar(manner.legal(game, view), record["max_tokens"], Frame())
        yield (
            "It was trained under a grammar (`legal_moves`), and needs it. This one is for the first turn of a demo "
            "scenario. At each turn, make `ACTION` list the offers that are within its limit and, if it may accept the "
            "standing offer, `[DEAL]` as it would write that. In vLLM:"
        )
        yield _in_vllm("grammar", grammar, record["max_tokens"])
    if manner.needs_a_game:
        spec = {"name": "http://localhost:8000/v1", **manner.changed, "prompt": "prompts.yaml"}
        spec |= {"max_tokens": record["max_tokens"]} if manner.legal_moves else {}
        yield "Or leave all that to negotiation-trl. With the prompts above in a file, this player is the served model:"
        yield _fenced("json", f"{json.dumps(spec)}\n")


def _in_vllm(kind: str, text: str, max_tokens: int | None) -> str:
    lines = "".join(f"    {line!r}\n" for line in text.splitlines(keepends=True))
    code = f"""\
from vllm import LLM, SamplingParams
from vllm.sampling_params import StructuredOutputsParams

{kind} = (\n{lines})
llm = LLM(folder, structured_outputs_config={{"backend": "guidance"}})  # a whole model, as `export --merge` gives
allowed = StructuredOutputsParams({kind}={kind})
sampling = SamplingParams(max_tokens={max_tokens}, structured_outputs=allowed)
reply = llm.chat(messages, sampling)[0].outputs[0].text
"""
    return _fenced("python", code)


def _read(path: Path) -> str:
    return path.read_text(encoding="utf-8", errors="replace")


def _is_on_the_hub(model: str) -> bool:
    return bool(re.fullmatch(r"[\w.-]+/[\w.-]+", model)) and not Path(model).exists()


def _plain(name: str) -> str:
    return re.sub(r"[^-_. A-Za-z0-9]", "_", name)


def _fenced(language: str, text: str) -> str:
    fence = "`" * max(3, *(len(run) + 1 for run in re.findall("`*", text)))
    return f"{fence}{language}\n{text}{fence}"


def _without_addresses(value: object) -> object:
    """A private folder or server is nothing that a reader could use."""
    if isinstance(value, dict):
        return {key: _without_addresses(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(_without_addresses, value))
    if isinstance(value, str):
        return Path(value).name if re.fullmatch(r"/\S+", value) else re.sub(r"https?://[^#\s\"]*", "SERVER", value)
    return value


def headline(logs: Record, prefix: str) -> dict[str, str]:
    """The metrics worth a glance, with their labels."""
    for role, other in OTHER.items():
        if f"{prefix}outcome/{other}_fault" in logs:
            errors = {f"{role}_error_rate": f"{role} errors", f"outcome/{other}_fault": f"{other} faults"}
            return {"reward": "reward", "deal_rate": "deals", **errors, f"outcome/{role}_quit": "quits"}
    return {"reward": "reward"}


def held_out_table(before: Record, after: Record) -> list[list[str]]:
    rows = (
        [label, *(figure(logs, "eval_", name) for logs in (before, after))]
        for name, label in headline(after, "eval_").items()
    )
    return [["held out", "before", "after"], *rows]


def figure(logs: Record, prefix: str, name: str) -> str:
    value = logs.get(prefix + name)
    return "-" if value is None else f"{value:.3f}" if name == "reward" else f"{value:.1%}"
