"""A row's prompt, as a model is asked it."""

from dataclasses import replace

from lmbase.data.messages import Chat, Example, Text, turn
from lmbase.data.rendering import check_complete
from lmbase.errors import RowError


def under_system(example: Example, system: str | None) -> Example:
    """`system` replaces the example's own system prompt. An empty one removes it, and None keeps it."""
    if system is None:
        return example
    if isinstance(example, Text) and not example.is_request:
        raise RowError("it is plain text, which has no place for a system prompt")
    chat = example.as_chat()
    turns = chat.prompt[1:] if chat.prompt and chat.prompt[0]["role"] == "system" else chat.prompt
    return replace(chat, prompt=[turn("system", system)] * bool(system) + turns)


def check_can_be_sent(example: Example) -> None:
    """To a served model."""
    check_complete(example)
    if isinstance(example, Text) and not example.is_request:
        raise RowError("it is plain text, which a served chat model cannot continue")
    if isinstance(example, Chat) and (
        example.template_arguments or any(m.keys() & {"tool_calls"} for m in example.prompt)
    ):
        raise RowError("it has tools or template arguments, which are not sent to a served model")
