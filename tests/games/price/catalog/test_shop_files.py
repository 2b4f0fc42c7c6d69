"""Rows that are no product, or not the product that their writer meant."""

import json
import re

import pytest
from openpyxl import Workbook
from support import ROOT

from negotiation_trl.errors import InputError
from negotiation_trl.games.price.catalog.loading import read_as, read_products
from negotiation_trl.games.splits import Reading

CASES = ROOT / "tests/data/cases/catalogs"
THREE = "Lamp,100,40|Rug,300,120|Tent,200,90"


@pytest.fixture
def read(tmp_path):
    def read(rows, header="title,list_price,cost", **settings):
        (tmp_path / "a.csv").write_text(f"{header}|{rows}|".replace("|", "\n"))
        return read_products(tmp_path / "a.csv", **settings)

    return read


@pytest.mark.parametrize("skip_incomplete", [False, True])
@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("total_items.xlsx", "row 5: this row adds up"),
        ("total_unrounded.xlsx", "row 5: this row adds up"),
        ("subtotals.xlsx", "row 4: this row adds up"),
        ("open_quote.csv", "line 3: a quote opens here .* 3 products"),
        ("unquoted_thousands.csv", "line 3: 1,299 is read as two cells"),
        ("swapped.csv", "may be swapped"),
    ],
)
def test_each_faulty_case_is_refused_by_its_row(name, message, skip_incomplete):
    with pytest.raises(InputError, match=message):
        read_products(CASES / name, skip_incomplete=skip_incomplete)


@pytest.mark.parametrize(
    ("name", "products", "notice"),
    [
        ("shopify_variants", [("Tee", 2000, 800), ("Mug", 1200, 400)], "2 of 4 rows .* no `title`: line 4, line 5"),
        ("shopify_blank_cost", [("Tee", 2000, 800), ("Mug", 1200, 400)], r"1 of 3 rows .* `cost`: line 5 \('Mug'\)"),
        ("square_variable", [("Latte", 450, 110), ("Latte", 550, 140)], r"1 of 3 .* `list_price`: line 4 \('Gift'\)"),
    ],
)
def test_a_shop_s_export_loads_without_its_incomplete_rows(name, products, notice, caplog):
    with pytest.raises(InputError, match=r"line \d: .*--skip-incomplete"):
        read_products(CASES / f"{name}.csv")
    loaded = read_products(CASES / f"{name}.csv", skip_incomplete=True)
    assert [(each.title, each.list_price, each.cost) for each in loaded] == products
    assert re.search(notice, caplog.text)


def test_a_shop_s_names_fill_in_only_what_the_user_s_leave_open():
    def first(columns):
        product = read_products(CASES / "shopify_variants.csv", columns=columns, skip_incomplete=True)[0]
        return product.list_price, product.category, product.description

    assert first(None) == (2000, "Shirt", 'Soft, "warm" x')
    assert first("list_price=Variant Compare At Price") == (2500, "Shirt", 'Soft, "warm" x')
    assert first("list_price=Variant Price,cost=Cost per item") == (2000, "other", "")


def test_only_what_is_missing_is_skipped(read, tmp_path):
    rows = f"{THREE}|Gift,0.00,0|Vase,call us,5|Pen,9,N/A|Prices include VAT"
    assert len(read(rows, skip_incomplete=True)) == 3
    with pytest.raises(InputError, match=r"line 9: .*negative"):
        read(f"{rows}|Ink,-5,1", skip_incomplete=True)
    (path := tmp_path / "a.json").write_text(json.dumps([{"title": "A"}, {"title": "B", "list_price": 2, "cost": 1}]))
    assert [each.title for each in read_products(path, skip_incomplete=True)] == ["B"]


@pytest.mark.parametrize(
    ("rows", "line"),
    [
        *(
            (f"{THREE}|{title},600,250", 5)
            for title in ("TOTAL:", "Sum of all", "Summe", "合计", "Everything", "Yhteensä")
        ),
        (f"Total,600,250|{THREE}", 2),
        (f"Home total,400,160|{THREE}", 2),
        (f"{THREE}|Total,4100,1700", 5),  # times the quantities
        (f"{THREE}|Total stock value,600,83.33", 5),
        (f"{THREE}|Average,200,83.33", 5),
        (f"{THREE}|Subtotal outdoor,200,90|Pen,5,1", 5),
        (f"{THREE}|Gift,50,|Shop total,650,250", 6),
        # Of the rows that a filter showed:
        (f"{THREE}|Pen,5,1|Total,105,41|Prices include VAT", 6),
        (f"{THREE}|Pen,5,1|Total,100,40", 6),
        (f"Visible total,105,20.50|{THREE}|Pen,5,1", 2),
        (f"{THREE}|Pen,5,1|Total for indoor use,105,41", 6),
        (f"{THREE}|Pen,5,1|Average,52.50,20.50", 6),
        (f"{'|'.join([THREE] * 7)}|Total,700,280", 23),
    ],
)
def test_a_row_that_sums_up_others_is_refused(read, rows, line):
    with pytest.raises(InputError, match=f"line {line}: this row adds up"):
        read(rows, skip_incomplete=True)


def test_the_total_of_one_category_is_refused(read):
    rows = "|".join(["Lamp,100,40,home|Tent,200,90,outdoor"] * 10)
    with pytest.raises(InputError, match="line 22: this row adds up"):
        read(f"{rows}|Outdoor total,2000,900,", "title,list_price,cost,category")


@pytest.mark.parametrize("row", ["Total,45,20,", "Total,950,300,home"])
def test_among_many_rows_a_product_may_be_called_total(read, caplog, row):
    rows = "|".join(["Lamp,100,40,home|Tent,200,90,outdoor"] * 10)
    for catalogue in (f"{rows}|{row}", f"{row}|{rows}"):
        assert [each.title for each in read(catalogue, "title,list_price,cost,category")].count("Total") == 1
    assert "line 22: 'Total' is read as a product" in caplog.text


def test_a_workbook_s_subtotal_is_known_by_its_formula(tmp_path):
    def read(*last, **settings):
        book = Workbook()
        for row in [["title", "list_price", "cost"], ["Lamp", 100, 40], ["Rug", 300, 120], last]:
            book.active.append(row)
        book.save(tmp_path / "a.xlsx")
        return read_products(tmp_path / "a.xlsx", **settings)

    with pytest.raises(InputError, match="row 4: this row adds up"):
        read("Shown", "=SUBTOTAL(109,Table1[list_price])", "=_xlfn.AGGREGATE(9,5,C2:C3)")
    assert len(read("Total", "=SUBTOTAL(9,B2:B3)", skip_incomplete=True)) == 2


@pytest.mark.parametrize(
    "columns", [None, "title=Name,list_price=Regular price,cost=Cost of goods,category=Categories"]
)
@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("Soft.\\n\\nWarm &amp; dry.", "Soft.\n\nWarm & dry."),
        ("'- Soft\r\\n- Warm", "- Soft\n- Warm"),
        ("<p>Soft.</p>\\n<p>Warm.</p>", "Soft. Warm."),
        ("See C:\\\\new", "See C:\\new"),
    ],
)
def test_woocommerce_s_escapes_are_undone(read, columns, written, meant):
    header = "Name,Description,Sale price,Regular price,Cost of goods,Categories"
    (product,) = read(f'\'+1 Rug,"{written}",,30,12,"Rugs\\, mats"', header, columns=columns)
    assert (product.title, product.description, product.category) == ("+1 Rug", meant, "Rugs, mats")


def test_a_stored_run_gets_the_descriptions_that_it_began_with(tmp_path):
    path = tmp_path / "shop.csv"
    path.write_text("Name,Description,Sale price,Regular price,Cost of goods\nRug,Soft.\\nWarm &amp; dry.,,30,12")
    assert read_as(Reading(split_by="position"), path)[0].description == "Soft.\\nWarm &amp; dry."


def test_a_backslash_in_another_catalogue_stays(read):
    assert read("Rug,30,12,C:\\new", "title,list_price,cost,description")[0].description == "C:\\new"


@pytest.mark.parametrize(
    "rows",
    [
        f"{THREE}|Total Gym XLS,900,400",
        f"{THREE}|Overall,45,20",
        f"{THREE}|Total Wash,100,40",
        f"{'|'.join([THREE] * 7)}|Colgate Total,700,280",
        f"{THREE}|Colgate Total,500,100|Pen,5,1",
        "Lamp,100,40|Rug,300,120|Lamp and rug,400,160",
        f'{THREE}|"Monitor,\n27 inch",310,200',
        f'{THREE}|Monitor 27",310,200,"Sizes:\n24,27\nblack, grey, white"',
        f"{THREE}|Sticker,500,2,100|Sofa,1299,700,120",
    ],
)
def test_what_only_looks_wrong_loads(read, rows):
    assert len(read(rows, "title,list_price,cost,description")) == rows.count("|") + 1


@pytest.mark.parametrize(
    ("header", "rows"),
    [
        ("title,list_price,cost", '"Lamp,100,40|Monitor 27",310,200'),
        ("title;list_price;cost", '"Lamp;100,50 €;40 €|Monitor 27";310 €;200 €'),
        ("title,list_price,cost,note", '"Lamp, brass",100,40,"old|Rug,300,120,|Monitor,310,200,27"'),
    ],
)
def test_a_stray_quote_is_refused(read, header, rows):
    with pytest.raises(InputError, match="line 2: a quote opens here"):
        read(rows, header)


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("title,list_price,cost,note", "Sofa,$1,299.00,$700.00"),
        ("title,list_price,cost,note", "Sofa,2500,1,299"),
        ("title,list_price,cost,note", "Sofa,1,000,700"),
        ("title,list_price,cost,note", "Pen,4,99,2"),
        ("title,list_price,cost,note,sku", "Car,12,500,9,000"),
        ("title,list_price,cost,budget", "Sofa,1,299,700"),
        ("title,cost,list_price,note", "Sofa,700,1,299"),
        ("title,list_price,cost", "Sofa,1,299"),
    ],
)
def test_a_price_that_its_comma_splits_is_refused(read, header, row):
    with pytest.raises(InputError, match=r"line 2: .* looks like one price"):
        read(row, header, skip_incomplete=True)


def test_a_cost_above_its_list_price_is_named(read, caplog):
    assert len(read(f"{THREE}|Vase,90,120")) == 4
    assert "above the list price in line 5 ('Vase')" in caplog.text
    assert "swapped" not in caplog.text
