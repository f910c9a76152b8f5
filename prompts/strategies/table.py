"""Every search strategy, by the name that `SearchConfig.strategy` holds."""

from prompts.strategies.base import SearchStrategy
from prompts.strategies.metaspo import MetaSPOSearch
from prompts.strategies.pool import PoolSearch

STRATEGIES: dict[str, type[SearchStrategy]] = {"pool": PoolSearch, "metaspo": MetaSPOSearch}
