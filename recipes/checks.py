"""The reward of the `online` recipe."""


def one_word(reply: str, row: dict[str, str]) -> float:
    """Full marks for the right word and nothing else, and partial credit on the way there."""
    words = [word.strip(".,:!\"'") for word in reply.lower().split()]
    if words == [row["target"]]:
        return 1.0
    if {"positive", "negative"}.intersection(words) == {row["target"]}:
        return 0.5
    return 0.0
