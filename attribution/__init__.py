"""Training data attribution: which rows of a corpus are behind a model's answer.

Every method turns an answer into a vector, so that a score is a dot product. The main one is AirRep (arXiv
2505.18513), and the others are the baselines that it must beat. Each subpackage imports only those above it:

    labels/    the losses after real fine-tunes on subsets of the corpus, and the LDS that they measure
    encoder/   AirRep's encoder and its training
    methods/   one class for each entry of `config.METHODS`
    index/     the stored vectors of a corpus, the queries against them, and `task: select`
    audit/     the suspect rows of an index, found with no query, and `task: audit`
"""

from lmbase.lazy import lazy_exports

__getattr__ = lazy_exports(__name__, {"AirRep": "attribution.airrep", "Attributor": "attribution.attributor"})
