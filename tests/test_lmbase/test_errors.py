from lmbase.errors import quoted


def test_a_quotation_that_is_cut_says_so_and_closes():
    assert [quoted(value, 7) for value in ("short", "longer", [1, 2, 3])] == ["'short'", "'long…'", "[1, 2…]"]
