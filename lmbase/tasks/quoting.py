"""Users' text inside a request to the optimizer or the judge, set so that it cannot pass for the request."""

import json
from itertools import count


def quoted(text: str, limit: int | None = None) -> str:
    """One line in double quotes. Past the limit, the middle is left out."""
    if limit and len(text) > limit:
        text = f"{text[: limit // 2]} [...] {text[-limit // 2 :]}"
    return json.dumps(text, ensure_ascii=False)


def free_tag(name: str, text: str) -> str:
    """A tag's name that the text does not use."""
    names = (f"{name}{number or ''}" for number in count())
    return next(tag for tag in names if f"<{tag}>" not in text and f"</{tag}>" not in text)
