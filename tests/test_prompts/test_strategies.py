"""A strategy can be added from outside, and MetaSPO's sends the requests that stored searches expect."""

import hashlib
import json
import sqlite3
from contextlib import closing
from typing import get_args

import pytest

import prompts
from lmbase.tasks.grading import Trial
from prompts.config import SearchConfig
from prompts.strategies.base import SearchStrategy
from prompts.strategies.table import STRATEGIES
from prompts.writers.base import ProposalRequest
from tests.test_prompts import scripted
from trimtab import InputError, MetaSPO


class BestOfN(SearchStrategy):
    """Rewrites the system prompt without looking at failures, and takes the best on the first task."""

    @staticmethod
    def min_budget(splits, config):
        return len(splits[0].validation)

    @staticmethod
    def max_cost(splits, config):
        return config.system_candidates * sum(len(s.validation) for s in splits[:1]), config.system_candidates

    def run(self):
        split, [user] = next(iter(self.beams.items()))
        requests = [ProposalRequest(self.system, None, self.system.text, 99)] * self.config.system_candidates
        candidates = self.proposer.propose(requests, self.beams, 1, "Writing")
        scores = self.grader.scores(
            [Trial(split.task, c.text, user.text, split.validation) for c in candidates], ""
        )
        self.system, self.rounds = candidates[scores.index(max(scores))], 1
        return "rounds"


def test_a_new_strategy_is_one_class_and_one_entry(monkeypatch):
    monkeypatch.setitem(STRATEGIES, "best_of_n", BestOfN)
    monkeypatch.setattr(SearchConfig, "chosen_strategy", "best_of_n")
    worths = iter([-9, 9, -8])
    optimizer = scripted.Optimizer(rewrite=lambda *_: f"<prompt>[worth {next(worths)}]</prompt>")
    source, unseen = scripted.tasks(2)
    result = MetaSPO(scripted.Base(), optimizer, system_candidates=3, rows=16).run(source, unseen)
    assert result.system_prompt == "[worth 9]"
    assert result.metrics["search"]["base_calls"] == result.metrics["planned_calls"]["search"] == 3 * 12
    assert result.metrics["unseen"]["mean"]["prompts"]["after"]["score"] == 1
    with pytest.raises(InputError, match="can take 12 calls"):
        MetaSPO(scripted.Base(), optimizer, rows=16, max_calls=11).run(source)


def test_the_recipe_key_names_every_entry_of_the_table():
    assert set(get_args(get_args(SearchConfig.model_fields["strategy"].annotation)[0])) == set(STRATEGIES)
    with pytest.raises(InputError, match=r"`search\.strategy`"):
        MetaSPO(scripted.Base(), scripted.Optimizer(), strategy="gepa").run(scripted.tasks(1))


def test_the_package_exports_metaspo():
    assert prompts.MetaSPO is MetaSPO


def judge(chats):
    return [f"Score: {1 + len(chat[0]['content']) % 5}" for chat in chats]


def request_digest(selection):
    base, optimizer = scripted.Base(), scripted.Optimizer(drift=0.1)
    base.__qualname__, optimizer.__qualname__ = "base", "optimizer"
    source = [scripted.task("a", test=4), scripted.task("b", test=4, rubric="Names a colour.")]
    search = {"rounds": 2, "rows": 12, "user_candidates": 4, "system_candidates": 5, "selection": selection}
    MetaSPO(base, optimizer, judge=judge, cache=f"{selection}.sqlite", **search).run(
        source, scripted.task("c", test=4), induced_prompts=1, adaptation_rounds=1
    )
    with closing(sqlite3.connect(f"{selection}.sqlite")) as database:
        keys = database.execute("SELECT hex(model), hex(request) FROM replies ORDER BY rowid").fetchall()
    return hashlib.sha256(json.dumps(keys).encode()).hexdigest()[:16]


@pytest.mark.parametrize(
    ("selection", "digest"), [("race", "fb49863680fd6ab6"), ("exhaustive", "065c5293730275ce")]
)
def test_a_search_sends_the_released_requests_in_the_released_order(selection, digest):
    """The digests were recorded before strategies existed. If one changes, stored searches no longer resume."""
    assert request_digest(selection) == digest
