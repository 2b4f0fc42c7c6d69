"""Catalogues as people keep them."""

import datetime
import json
from decimal import Decimal

import pandas
import pytest
from datasets import Dataset, DatasetDict
from openpyxl import Workbook

from negotiation_trl import evaluate, load_catalog
from negotiation_trl.cli import main
from negotiation_trl.errors import InputError
from negotiation_trl.games.price.catalog.loading import read_products
from negotiation_trl.games.price.catalog.product import Product

ROWS = [
    {"title": "Café, crème", "list_price": 19.99, "cost": 0.29, "budget": None},
    {"title": "Piano", "list_price": 1299, "cost": 700, "budget": 900},
]
EXPECTED = [Product("other_1", "Café, crème", 1999, 1599, 29), Product("other_2", "Piano", 129_900, 90_000, 70_000)]
PLAIN = 'title,list_price,cost,budget\n"Café, crème",19.99,.29,\nPiano,1299,700,900\n'
GERMAN = "title;list_price;cost;budget\nCafé, crème;19,99 €;0,29 €;\nPiano;1.299 €;700,- €;900 EUR\n"
FRAME = pandas.DataFrame(ROWS)


@pytest.fixture
def saved(tmp_path):
    def save(content, name="a.csv"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return save


@pytest.fixture
def workbook(tmp_path):
    def save(formats=None, hidden=(), **sheets):
        book = Workbook()
        book.remove(book.active)
        for name, rows in sheets.items():
            sheet = book.create_sheet(name)
            sheet.sheet_state = "hidden" if name in hidden else "visible"
            for row in rows:
                sheet.append(row)
            for cell, number_format in (formats or {}).items():
                sheet[cell].number_format = number_format
        book.save(tmp_path / "a.xlsx")
        return tmp_path / "a.xlsx"

    return save


SPELLINGS = {
    "plain.csv": PLAIN,
    "bom and crlf.CSV": "\ufeff" + PLAIN.replace("\n", "\r\n"),
    "old mac.csv": PLAIN.replace("\n", "\r"),
    "german.csv": GERMAN,
    "windows.csv": GERMAN.encode("cp1252"),
    "unicode text.txt": GERMAN.replace(";", "\t").encode("utf-16"),
    "big endian.tsv": ("\ufeff" + GERMAN.replace(";", "\t")).encode("utf-16-be"),
    "sep line.csv": f"sep=;\n{GERMAN}",
    "title above.csv": f"Price list; spring, 2026\n,,,\n\n{PLAIN}\n,,,\n",
    "headers.csv": PLAIN.replace("title,list_price,cost,budget", " TITLE ,ListPrice,Cost (USD),Budget in $"),
    "signs.csv": 'title,list_price,cost,budget\n"Café, crème",$19.99,0.29 USD,N/A\nPiano,"$1,299",US$ 700,9.0E+02\n',
    "padded.csv": 'title, list_price, cost, budget\n"Café, crème", 19.99, .29\nPiano, "1,299", 700, 900\n',
    "trailing commas.csv": PLAIN.replace("9,\n", "9,,\n").replace("900\n", "900,\n"),
    "two exports.csv": PLAIN.replace("Piano", "title,list_price,cost,budget\nPiano"),
    "extra columns.csv": FRAME.assign(SKU="x", note="y").to_csv(),
    "list.json": json.dumps(ROWS, indent=1),
    "wrapped.json": json.dumps({"count": 2, "products": ROWS}),
    "pandas.json": FRAME.to_json(),
    "columns.json": json.dumps({key: [row[key] for row in ROWS] for key in ROWS[0]}),
    "lines.json": FRAME.to_json(orient="records", lines=True),
    "gaps.jsonl": f"{json.dumps(ROWS[0])}\n\n{{}}\n{json.dumps({k.upper(): str(v) for k, v in ROWS[1].items()})}",
    "powershell.jsonl": FRAME.to_json(orient="records", lines=True, force_ascii=False).encode("utf-16"),
    "a.parquet": FRAME.assign(photo=b"\xff").astype({"cost": "float32"}).to_parquet(),
    "decimals.parquet": FRAME.assign(cost=[Decimal("0.290"), Decimal("700.000")]).to_parquet(),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_every_spelling_gives_the_same_products(saved, tmp_path, name):
    assert read_products(saved(SPELLINGS[name], name)) == EXPECTED
    assert name.endswith(".txt") or read_products(tmp_path) == EXPECTED


def test_a_dataset_and_a_list_are_split_like_a_file(saved):
    expected = {name: part.to_list() for name, part in load_catalog(saved(PLAIN)).items()}
    for source in (ROWS, Dataset.from_pandas(FRAME).with_format("numpy")):
        assert {name: part.to_list() for name, part in load_catalog(source).items()} == expected


def test_all_splits_have_the_same_types_though_one_lacks_a_price_history():
    catalog = load_catalog([ROWS[0], ROWS[1] | {"current_price": 5}])
    assert catalog["train"].features == catalog["test"].features


@pytest.mark.parametrize("source", [FRAME, DatasetDict(train=Dataset.from_list(ROWS))], ids=["frame", "dict"])
def test_another_object_is_told_what_to_be(source):
    with pytest.raises(InputError, match="one Dataset"):
        load_catalog(source)


SHEET = [["Spring"], [], [None, "Title", "List price", "Cost", "Budget"], *([None, *row.values()] for row in ROWS)]


def test_a_workbook_gives_the_products_of_its_visible_sheets(workbook, caplog):
    euros = {"C4": "#,##0.00\\ [$€-407]", "C5": '_-* #,##0.00\\ "€"_-;\\-* #,##0', "D5": "[$-409]0.00;[Red]0"}
    sheets = {"Notes": [["Hello"]], "Old": SHEET, "A": SHEET[:4], "B": [*SHEET[:3], [], SHEET[4]]}
    assert read_products(workbook(euros, ["Old"], **sheets)) == EXPECTED
    assert "'Notes', 'A', 'B', 'Old' in" in caplog.text
    assert "products are read from 'A', 'B'" in caplog.text
    assert "The prices are in EUR" in caplog.text


@pytest.mark.parametrize(
    ("formats", "budget", "message"),
    [
        ({"C4": '"$"0.00', "C5": "0.00 [$€-407]"}, 900, "row 5: `list_price` is '1299' in EUR, but other .* in USD"),
        ({"E5": "0%"}, 0.8, "sheet 'A', row 5: `budget` is '80.00%'"),
        ({}, datetime.date(2026, 5, 12), "row 5: `budget` is '2026-05-12"),
        ({}, "=C5*0.7", "row 5: `budget` is a formula with no saved result"),
    ],
)
def test_what_a_cell_only_shows_is_not_lost(workbook, formats, budget, message):
    with pytest.raises(InputError, match=message):
        read_products(workbook(formats, A=[*SHEET[:4], [*SHEET[4][:4], budget]]))


def test_a_formula_counts_as_its_saved_result(saved):
    from io import BytesIO
    from zipfile import ZipFile

    import fuzzing

    sheet = ZipFile(BytesIO(fuzzing.workbook())).read(fuzzing.SHEET)
    computed = sheet.replace(b"<v>10</v>", b"<f>6+6</f><v>12</v>").replace(b'ref="A1:D3"', b'ref="A1"')
    assert [each.list_price for each in read_products(saved(fuzzing.workbook(computed), "a.xlsx"))] == [1999, 1200]


def test_all_that_is_passed_over_is_named(saved, tmp_path, caplog):
    saved("", "old.xls")
    saved(f"Spring prices\n{SPELLINGS['two exports.csv'].replace('budget', 'budgte')}".encode("cp1252"))
    read_products(tmp_path)
    for notice in ("not read: 'old.xls'", "Windows-1252", "'Spring prices'", "line 4 repeats", "not used: 'budgte'"):
        assert notice in caplog.text


def test_a_row_of_a_dataset_with_only_an_unused_column_is_named(caplog):
    assert read_products(Dataset.from_list([*(row | {"sku": 1} for row in ROWS), {"sku": 3}])) == EXPECTED
    assert "empty in every column that is used: '3'" in caplog.text


MINE = 'Name,"Price, retail",cost,Wholesale,budget\n"Café, crème",19.99,1,.29,\nPiano,1299,1,700,900\n'
MAPPED = {"title": "name", "list_price": "Price, retail", "cost": "Wholesale"}


@pytest.mark.parametrize("columns", [MAPPED, json.dumps(MAPPED), "title=Name, list_price=Price, retail,cost=Wholesale"])
def test_columns_can_be_mapped(saved, columns):
    assert read_products(saved(MINE), columns=columns) == EXPECTED


def test_the_mapping_and_the_decimal_mark_reach_every_command(saved, recipe, tmp_path, capsys):
    path = saved("Name;MSRP;cost\n" + "Lamp;1.299;500\n" * 4 + "Gift card;;\n")
    flags = ["--columns", "title=Name,list_price=MSRP", "--decimal", "comma", "--skip-incomplete"]
    main(["catalog", str(path), "--json", *flags])
    assert json.loads(capsys.readouterr().out.splitlines()[0])["list_price"] == 1299
    main(["eval", "--buyer", "scripted", "--seller", "scripted", "--catalog", str(path), "--output-dir", "e", *flags])
    with pytest.raises(SystemExit, match="0"):
        recipe(f"--catalog {path} {' '.join(flags)} --dry_run --per_device_train_batch_size 2")
    rows = Dataset.from_dict({"Name": ["Lamp"], "list_price": ["1.299"], "cost": [500]})
    evaluate("scripted", "scripted", rows, columns={"title": "Name"}, decimal="comma", output_dir="f")
    for folder in "ef":
        assert '"list_price": 1299.0' in (tmp_path / folder / "episodes.jsonl").read_text()


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        (None, "line 1: no column is called `title` or `list_price`, among 'Name', .*--columns \"title="),
        (MAPPED | {"budget": "Limit"}, "no column is called `Limit`"),
        ({"Name": "title"}, "this package's name comes first"),
        ({"titel": "Name"}, "Did you mean `title`"),
        ("title", "give each column the name"),
        ("title=a,title=b", "mapped twice"),
    ],
)
def test_a_wrong_mapping_is_named(saved, columns, message):
    with pytest.raises(InputError, match=message):
        read_products(saved(MINE), columns=columns)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("Pen,10,5,a\nInk,10,,b", "line 3: `cost` is missing"),
        ('"Two\nlines",10,,a', "line 2: `cost` is missing"),
        (",10,5,a", "line 2: `title` is missing"),
        ("Pen,-10,5,a", "line 2: `list_price` is '-10', which is negative"),
        ("Pen,1.299,5.50,a", "line 2: .*thousands or a fraction"),
        ('Pen,"1,299",5.50,a\nInk,"9,50",5,b', "line 2: .*thousands or a fraction"),
        ("Pen,$10,5,a\nInk,10,5 €,b", "line 3: `cost` is '5 €', but other prices are in USD"),
        ("Pen,10,5,a\nInk,10,5,a", "line 3: the codename 'a' is taken by .*line 2"),
        ("Pen,1,299,5,a", "line 2: there are more cells"),
        ("Pen,9,5,\nInk,9,5,\nSofa,1,299,500,", "line 4: there are more cells"),
        ('"Pen,10,5,a\nInk,10,5,b', "line 2: not valid CSV"),
        ("Pen,10,5,a\nInk,2,1,b\nTotal,12,6,", "line 4: this row adds up the others"),
        ("Pen,10,5,a\nInk,2,1,b\nPrices include VAT", "line 4: `list_price` is missing"),
        ("Pen,10,5,a", "has 1 products, too few to split"),
    ],
)
def test_a_wrong_row_is_named_with_its_file_and_cause(saved, rows, message):
    with pytest.raises(InputError, match=rf"a\.csv.* {message}"):
        load_catalog(saved(f"title,list_price,cost,codename\n{rows}"))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "", "is empty"),
        (
            "a.csv",
            "Pen,$9,5\ntitle,list_price,cost\nInk,9,5",
            "line 1 looks like a product, but stands above the header",
        ),
        ("a.csv", "title;list_price;cost\nPen;1,299;5", "line 2: .*thousands or a fraction"),
        ("a.csv", "title,list_price,cost,Cost\nPen,9,5,6", "both 'cost' and 'Cost'"),
        ("a.csv", "title,list_price,cost (cents)\nPen,9,500", "no column is called `cost`"),
        ("a.csv", "title,list_price ($),cost (€)\nPen,9,5", "'cost \\(€\\)', but other prices are in USD"),
        ("a.csv", "title,list_price,cost,currency\nPen,9,5,usd\nInk,9,5,GBP", "line 3: `currency` is 'GBP'"),
        ("a.csv", "title,list_price,cost\n茶碗と湯呑み、急須,9,5".encode("shift_jis"), "Save it as UTF-8"),
        ("a.json", '[{"title": "Pen", "cost": 5, "cost": 6}]', "'cost' is given twice"),
        ("a.json", json.dumps([ROWS[0], 5]), "product 2: a product must be an object"),
        ("a.json", json.dumps({"a": ROWS, "b": ROWS}), "one list of products"),
        ("a.json", json.dumps([ROWS[0] | {"title": "\ud83d"}]), "product 1: `title` holds half a character"),
        ("a.json", json.dumps([ROWS[0] | {"title": {"en": "Pen"}}]), "`title` is a dict"),
        ("a.json", json.dumps([ROWS[0] | {"cost": True}]), "`cost` is 'True'"),
        ("a.jsonl", f"{json.dumps(ROWS[0])}\n\n{{", "line 3: not valid JSON"),
        ("a.parquet", PLAIN, "no readable Parquet file"),
        ("a.xlsx", PLAIN, "no readable workbook"),
        ("a.xls", PLAIN, "Save it as one of"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_a_wrong_file_is_named_with_its_cause(saved, name, content, message):
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        load_catalog(saved(content, name))


def test_a_folder_may_mix_decimal_marks_but_not_currencies(saved, tmp_path):
    saved(GERMAN), saved(PLAIN, "b.csv")
    assert [product.list_price for product in read_products(tmp_path)] == [1999, 129_900] * 2
    saved(SPELLINGS["signs.csv"], "c.csv")
    with pytest.raises(InputError, match=r"c\.csv, line 2: .*other prices are in EUR"):
        read_products(tmp_path)


def test_a_product_may_be_called_total(saved):
    assert len(read_products(saved("title,list_price,cost\nBrush,4,1\nTotal,4,2"))) == 2
