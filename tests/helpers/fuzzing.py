"""What must hold for any bytes. `make fuzz` hands these to atheris, and test_fuzzing.py runs them on fixed input."""

import io
import logging
import re
import sys
from contextlib import nullcontext, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from zipfile import ZipFile

if __name__ == "__main__":
    import atheris

with atheris.instrument_imports(include=["negotiation_trl"]) if __name__ == "__main__" else nullcontext():
    from support import CASES, LAMP, negotiate

    from negotiation_trl import json_action
    from negotiation_trl.errors import InputError
    from negotiation_trl.evaluation.audit import audit
    from negotiation_trl.games.logs import to_record
    from negotiation_trl.games.price.catalog.loading import read_products
    from negotiation_trl.games.price.catalog.prices import PriceReader
    from negotiation_trl.games.price.catalog.product import Product
    from negotiation_trl.games.price.money import format_price, parse_cents
    from negotiation_trl.games.price.moves import read_reply
    from negotiation_trl.games.registry import read_log, replay
    from negotiation_trl.games.replies import reply_parts
    from negotiation_trl.storage.reading import read_yaml_mapping
    from negotiation_trl.ui.report.episodes import show

FOLDER = TemporaryDirectory()
SHEET = "xl/worksheets/sheet1.xml"


def as_file(name, data):
    (path := Path(FOLDER.name, name)).write_bytes(data)
    return path


def reply(data):
    text = data.decode(errors="replace")
    assert len(reply_parts(text)) == len(text)
    json_action(text)
    episode = negotiate()
    with suppress(InputError):
        episode.game.words.hear(episode, text)
    if statement := episode.submit(text):
        # What crosses the table must mean to the other side what it meant to the referee.
        assert read_reply(str(statement), LAMP.codename).action == statement.action
        assert statement.action.price <= LAMP.budget
    if episode.outcome is None:
        episode.submit("Action: [QUIT]")
    record = to_record(episode)
    assert replay(record).reward == episode.reward
    audit([episode])
    show(record)


def price(data):
    text = data.decode(errors="replace")
    if cents := parse_cents(text):
        assert parse_cents(format_price(cents)) == cents
    readings = set()
    for reader in (PriceReader(mark, stated, None) for mark in (".", ",", None) for stated in (False, bool(mark))):
        with suppress(InputError):
            if (cents := reader.optional("cost", text)) is not None:
                assert cents > 0
                assert PriceReader().optional("cost", cents / 100) == cents
                readings.add(cents)
    assert len(readings) < 2 or re.fullmatch(r"\D*\d{1,3}[.,]\d{3}\D*", text)


def workbook(sheet=None):
    """A small one, with other XML for its sheet if that is given."""
    from openpyxl import Workbook

    book, saved, changed = Workbook(), io.BytesIO(), io.BytesIO()
    for row in (["title", "list_price", "cost", "note"], ["Pen", 19.99, "5,50 €", "=1+1"], ["Ink", 10, 2]):
        book.active.append(row)
    book.active["B2"].number_format = "#,##0.00 [$€-407]"
    book.save(saved)
    with ZipFile(saved) as source, ZipFile(changed, "w") as target:
        for name in source.namelist():
            target.writestr(name, sheet if name == SHEET and sheet is not None else source.read(name))
    return changed.getvalue()


def catalog(data):
    if data.startswith(b"<"):
        path = as_file("a.xlsx", workbook(data))
    else:
        kinds = {b"P": "a.parquet", b"[": "a.json", b"{": "a.jsonl"}
        path = as_file(kinds.get(data[:1], "a.csv"), data)
    try:
        products = read_products(path)
    except InputError as error:
        assert path.name in str(error)  # noqa: PT017
        return
    assert [Product.from_row(each.to_row()) for each in products] == products
    assert len({each.codename for each in products}) == len(products)


def settings_and_logs(data):
    with suppress(InputError):
        list(read_log(as_file("a.jsonl", data))) if data.startswith(b"{") else read_yaml_mapping(as_file("a", data))


def seeds():
    import pyarrow
    from pyarrow import parquet

    columnar = io.BytesIO()
    parquet.write_table(pyarrow.table({"title": ["Pen", "Ink"], "list_price": [9.5, 8], "cost": [1, 2]}), columnar)
    texts = {
        reply: [
            "<think>hm</think>Thought: a\n**Talk:** It is $40.\nAction: [BUY] $1,5.50 (1x lamp_1)",
            "Talk: no\nAction: [BUY] $50",
            '```json\n{"a": [1]}\n```',
            "90 is too much, how about 45 bucks?",
        ],
        price: ["$1,299.99", "1.299,00 €", "CHF 1'299.-", "1.999E+01", "(5.00)", "1.299", "Rs. 1,29,999"],
        catalog: [
            'Prices\n\nTitle;List Price (EUR);cost;budget;codename;currency\n"Pen; red";1.299,00 €;5,5;;a;EUR\n',
            "title,list_price,highest_price,lowest_price,features\nPen,$9,$10,$5,Blue ink\nTotal,9,9,9,\n",
            '[{"title": "Pen", "list_price": 9.5, "cost": "$1", "description": ["a"], "category": "b"}]',
            '{"title": "Pen", "list_price": 9.5, "cost": 1}\n{"title": "Ink", "list_price": 2, "cost": 1}',
            '{"title": {"0": "Pen"}, "list_price": {"0": 9}, "cost": {"0": 1}}',
        ],
        settings_and_logs: [
            CASES.read_text().split("\n")[0],
            "a: &b [1e-6, yes, !!int 3, 2026-01-31]\nc: {<<: {d: *b}}",
        ],
    }
    given = {target: [text.encode() for text in each] for target, each in texts.items()}
    given[catalog] += [columnar.getvalue(), ZipFile(io.BytesIO(workbook())).read(SHEET)]
    return given


if __name__ == "__main__":
    logging.disable()
    target, corpus = globals()[sys.argv[1]], Path(".cache", "fuzz", sys.argv[1])
    corpus.mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(seeds()[target]):
        (corpus / f"seed-{number}").write_bytes(seed)
    atheris.Setup([sys.argv[0], str(corpus), f"-artifact_prefix={corpus}-", "-timeout=20", *sys.argv[2:]], target)
    atheris.Fuzz()
