"""The price game's own measures of the scored side."""

from ..offers import metrics
from .referee import Negotiation
from .reward import gain_of

# Xia et al.'s sums over the products. Each is its mean over episodes times the number of groups.
TOTALS = ("sp", "snp")


def measure(episode: Negotiation, tokens: int | None) -> metrics.Measures:
    product, role = episode.product, episode.rules.role
    deal = episode.price is not None
    saved = 0 if episode.price is None else gain_of(role, product, episode.price)
    surplus = product.budget - product.cost
    first_offer, yardstick = episode.first_offer, product.budget if role == "buyer" else product.list_price
    own: metrics.Measures = {
        "deal_rate_mutual": deal if product.mutual_interest else None,
        "bargained_ratio": saved / surplus if deal and surplus > 0 else None,
        "first_offer_ratio": None if first_offer is None else first_offer / yardstick,
        "sp": saved / 100,
        "snp": saved / max(abs(surplus), 100),
    }
    return metrics.measure(episode, tokens, own, has_limit=True)
