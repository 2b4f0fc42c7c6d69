import hashlib
import json
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from negotiation_trl import load_catalog
from negotiation_trl.errors import InputError
from negotiation_trl.games.price.catalog import amazon
from negotiation_trl.games.price.catalog.demo import demo_products
from negotiation_trl.games.price.catalog.loading import read_products, split_products
from negotiation_trl.games.price.catalog.product import Product
from negotiation_trl.games.splits import Reading


def test_the_public_catalogue_has_its_published_figures(amazon_folder):
    products = read_products(amazon_folder)
    test = split_products(amazon_folder, Reading())["test"]
    assert len(products) == 930
    assert sum(product.mutual_interest for product in products) == 886
    assert sum(product.budget == product.cost for product in products) == 6
    assert max(len(product.description) for product in products) == 16_915
    assert [product.codename for product in test[:3]] == ["beauty_29", "other_451", "electronics_303"]
    assert (test[0].list_price, test[0].budget, test[0].cost) == (7000, 5600, 2324)
    assert (len(test), sum(not product.mutual_interest for product in test)) == (128, 5)
    assert sum(product.budget for product in test) == 3_992_558
    assert sum(product.cost for product in test) == 3_111_700


def test_the_other_settings_change_the_public_catalogue_as_documented(amazon_folder):
    highest, listed = read_products(amazon_folder), read_products(amazon_folder, "listed")
    assert sum(a.list_price != b.list_price for a, b in zip(highest, listed, strict=True)) == 468
    assert sum(product.current_price == product.cost for product in highest) == 392
    last = split_products(amazon_folder, Reading(test_split="last"))
    assert len(last["test"]) == 128
    assert last["train"][:128] == split_products(amazon_folder, Reading())["test"]


def test_the_pinned_sums_are_the_public_files(amazon_folder):
    sums = {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in amazon_folder.glob("*.json")}
    assert sums == amazon.SHA256


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    """A local server in place of the public one. Yields the file that it serves."""
    record = {"title": "Kite", "category": "toys", "list_price": "$9", "highest_price": "$1,000", "lowest_price": "$5"}
    served = tmp_path / "toys.json"
    served.write_text(json.dumps([record | {"description": "-", "features": "It flies."}, record]))
    server = ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path))
    threading.Thread(target=server.serve_forever, args=[0.01]).start()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(amazon, "URL", f"http://127.0.0.1:{server.server_port}")
    monkeypatch.setattr(amazon, "SHA256", {served.name: hashlib.sha256(served.read_bytes()).hexdigest()})
    yield served
    server.shutdown()
    server.server_close()


def test_a_download_is_cached_and_a_damaged_cache_is_mended(mirror):
    expected = [
        Product("toys_1", "Kite", 100_000, 80_000, 500, "It flies.", "toys"),
        Product("toys_2", "Kite", 100_000, 80_000, 500, "Kite", "toys"),
    ]
    assert read_products("amazon") == expected
    amazon.download()[0].write_text("[]")
    assert read_products("amazon") == expected
    mirror.unlink()
    assert read_products("amazon") == expected


@pytest.mark.parametrize("fault", ["does not match the known hash", "404"])
def test_a_failed_download_says_how_to_pass_a_folder(mirror, tmp_path, fault):
    mirror.unlink() if fault == "404" else mirror.write_text("[]")
    with pytest.raises(InputError, match=f"{fault}.*--catalog FOLDER"):
        read_products("amazon")
    assert not list(tmp_path.glob("cache/**/*.json"))


def test_the_demo_splits_are_disjoint_and_lose_no_cent():
    catalog = load_catalog("demo", validation_size=10)
    assert {name: len(part) for name, part in catalog.items()} == {"train": 507, "validation": 10, "test": 83}
    assert {Product.from_row(row) for part in catalog.values() for row in part} == set(demo_products())
    assert list(catalog["validation"]) == list(load_catalog("demo")["train"])[-10:]
