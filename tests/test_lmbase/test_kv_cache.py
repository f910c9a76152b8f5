import numpy as np
import pytest
import torch
from transformers import DynamicCache

from lmbase.scoring.kv_cache import RowCache


def states(tokens):
    return torch.randn(1, 2, tokens, 4), torch.randn(1, 2, tokens, 3)


@pytest.mark.parametrize("seed", range(5))
def test_it_holds_what_a_dynamic_cache_holds_as_tokens_are_added_and_dropped(seed):
    random, ours, theirs = np.random.default_rng(seed), RowCache(), DynamicCache()
    for _ in range(30):
        count = int(random.choice([1, 7, 300, 600]))
        for layer in range(2):
            new = states(count)
            assert all(map(torch.equal, ours.update(*new, layer), theirs.update(*new, layer)))
        if random.random() < 0.3:
            kept = torch.from_numpy(np.flatnonzero(random.random(theirs.get_seq_length()) < 0.6))
            ours.keep_only(kept)
            for layer in theirs.layers:
                layer.keys, layer.values = layer.keys[:, :, kept], layer.values[:, :, kept]
        assert ours.get_seq_length() == theirs.get_seq_length()


def test_a_new_token_does_not_move_the_cached_ones():
    cache = RowCache()
    before, after = (cache.update(*states(count), 0) for count in (20, 1))
    assert [own.data_ptr() for own in before] == [own.data_ptr() for own in after]
