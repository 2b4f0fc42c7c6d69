import pytest
from hypothesis import given
from hypothesis import strategies as st

from negotiation_trl.errors import InputError
from negotiation_trl.games.price.catalog.prices import PriceReader, decimal_marks

NOTATIONS = [(",", "."), (".", ","), (" ", ","), ("\u202f", ","), ("\xa0", "."), ("\u2019", "."), ("", ","), ("", ".")]
CURRENCIES = ["{}", "${}", "{} €", "€\xa0{}", "£{}", "CHF {}", "{} zł", "R$ {}", "{} kr.", "Fr. {}", "${} CAD", "{}EUR"]


@given(st.integers(1, 10**12), st.sampled_from(NOTATIONS), st.sampled_from(CURRENCIES), st.sampled_from([*".,", None]))
def test_a_price_with_cents_reads_the_same_in_every_notation(cents, notation, currency, others):
    text = currency.format(f"{cents // 100:,}".replace(",", notation[0]) + f"{notation[1]}{cents % 100:02}")
    assert PriceReader(others, currency=None).required("cost", text) == cents
    assert decimal_marks([text, "12", "1.299", 1.5]) == {notation[1]}


@pytest.mark.parametrize(
    ("text", "decimal", "stated", "cents"),
    [
        *[("1.299", ",", False, 129_900), ("1,299", ".", False, 129_900), ("$1,299", None, False, 129_900)],
        *[("1.299", ".", True, 130), ("1,299", ",", True, 130), ("1.299", ",", True, 129_900)],
        *[("0.299", None, False, 30), ("1.299.000", ".", False, 129_900_000), ("₹1,29,999", None, False, 12_999_900)],
        *[("1 299", None, False, 129_900), ("12.-", None, False, 1200), (1.299, None, False, 130)],
    ],
)
def test_thousands_are_told_from_a_fraction(text, decimal, stated, cents):
    assert PriceReader(decimal, stated, currency=None).required("cost", text) == cents


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        *((text, "thousands or a fraction") for text in ["1.299", "1,299", "€1,299", "$1.299"]),
        *((text, "negative") for text in ["-5", "\u22125", "$-5", "-$5", "(5.00)", "$ (5)", "5-", -5]),
        *((text, "above zero") for text in ["0", "0.004", "2k", "5 pcs", "99¢", "80%", "10-15", "1,2,3", "12.05.2026"]),
        *((text, "above zero") for text in ["1 2", "1,299.000,5", "$", "9" * 14, "1e99", float("inf"), "5\u00b2"]),
        ("$5 EUR", "one currency"),
    ],
)
def test_a_price_with_no_single_reading_names_the_cause(text, cause):
    with pytest.raises(InputError, match=cause):
        PriceReader(None, currency=None).required("cost", text)


def test_a_stated_mark_is_held_to():
    with pytest.raises(InputError, match="but the `decimal` mark is ','"):
        PriceReader(",", stated=True).required("cost", "19.99")
