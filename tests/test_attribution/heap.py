"""A fixture for the modules that fine-tune or unload models often. Importing it turns it on."""

import gc

import pytest


@pytest.fixture(autouse=True)
def frozen_heap():
    """Each of those collects garbage, and a walk over all that is imported takes longer than a tiny fine-tune."""
    gc.freeze()
    yield
    gc.unfreeze()
