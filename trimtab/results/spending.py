"""The sentences that say what a run has cost, or may cost."""

from collections.abc import Iterator, Mapping
from typing import Any

from lmbase.chat.budget import money


def sentences(metrics: Mapping[str, Any]) -> Iterator[str]:
    if not (spending := metrics.get("spending")):
        return
    for key, own in spending["models"].items():
        amount, assumed = _amount(own["input_tokens"] + own["output_tokens"], own["cost"]), own["assumed_tokens"]
        note = f" {assumed:,} of those tokens are upper bounds, because no usage was reported." * bool(assumed)
        yield f"Spent on `{key}` ({own['name']}): {amount}, in {own['requests']:,} requests.{note}"
    is_priced = all(own["cost"] is not None for own in spending["models"].values())
    budget = f" The budget is {_limits(spending['budget'])}." if "budget" in spending else ""
    yield f"Spent in all: {_amount(spending['tokens'], spending['cost'] if is_priced else None)}.{budget}"


def estimated(estimates: Mapping[str, Any]) -> Iterator[str]:
    models = "; ".join(f"`{key}` about {_amount(**own)}" for key, own in estimates["models"].items())
    yield f"If every call is made and every reply reaches `max_tokens`: {models}."
    if least := estimates["least_budget"]:
        yield f"The smallest budget for this recipe is {_limits(least)}."


def _amount(tokens: int, cost: float | None) -> str:
    return f"{tokens:,} tokens" + ("" if cost is None else f", costing {money(cost)}")


def _limits(limits: Mapping[str, float]) -> str:
    return " and ".join(
        f"{most:,.0f} tokens" if key == "tokens" else f"a cost of {money(most)}" for key, most in limits.items()
    )
