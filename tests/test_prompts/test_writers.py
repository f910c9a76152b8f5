"""What the optimizer is asked, and what is taken from its reply."""

from dataclasses import replace

import pytest

from lmbase.chat.requests import Reply
from prompts.lineage import Lineage
from prompts.writers.base import GradedRow, ProposalRequest, UnusableReply
from prompts.writers.full import FullWriter
from prompts.writers.guided import GuidedWriter
from tests.test_prompts import scripted

TASK = scripted.task("t")


def proposal(task=None, reply="red"):
    case = TASK.parts["train"].cases[1]
    failure = GradedRow(TASK, TASK.prompts[0], TASK.metric.grade(case, Reply(reply)))
    return ProposalRequest(
        Lineage().start(TASK.prompts[0] if task else "Help.", None, ""), task, "Help.", 99, [failure]
    )


@pytest.mark.parametrize(
    ("task", "reply", "prompt"),
    [
        (None, Reply(' say "red" or so." It is good'), 'You say "red" or so.'),
        (None, Reply(r' say \"red.\" Stop."'), 'You say "red." Stop.'),
        (None, Reply(" are brief\nAnd now"), "You are brief"),
        (None, Reply(" are brief\nAnd now", cut_off=True), "You are brief"),
        (TASK, Reply('Name the colour."'), "{input}\n\nName the colour."),
    ],
)
def test_the_prompt_is_the_prefilled_reply_up_to_its_closing_quote(task, reply, prompt):
    writer = GuidedWriter()
    assert writer.read_prompt(proposal(task), writer.rewrite(proposal(task), "Advice."), reply) == prompt


def test_a_reply_that_cannot_be_parsed_is_shown_without_its_question():
    wrong, unread = (
        GuidedWriter().analysis(proposal(reply=reply)).messages[0]["content"] for reply in ("red", "Well")
    )
    assert "Row 1 of t" in wrong
    assert "Row 1 of t" not in unread
    assert "one word long" in unread


def test_a_draft_in_reasoning_that_was_truncated_is_no_prompt():
    writer, text = FullWriter(), "Perhaps <prompt>Be brief.</prompt>, but"
    request = writer.rewrite(proposal(), "Advice.")
    assert writer.read_prompt(proposal(), request, Reply(text)) == "Be brief."
    with pytest.raises(UnusableReply, match="cut_off"):
        writer.read_prompt(proposal(), request, Reply(text, cut_off=True))


def test_a_small_optimizers_truncated_prompt_keeps_its_whole_sentences_except_in_the_papers_search():
    writer, direct = GuidedWriter(), replace(proposal(), in_one_call=True)
    request, reply = writer.rewrite(direct, ""), Reply(" name colours. Use one word. Never", cut_off=True)
    assert writer.read_prompt(direct, request, reply) == "You name colours. Use one word."
    for asked, text in ((proposal(), reply.text), (direct, " name colours and")):
        with pytest.raises(UnusableReply, match="cut_off"):
            writer.read_prompt(asked, request, Reply(text, cut_off=True))


@pytest.mark.parametrize("writer", [FullWriter(), GuidedWriter()])
def test_one_call_shows_the_row_its_target_and_the_metrics_feedback(writer):
    [row] = proposal().failures
    row = row._replace(grade=row.grade._replace(feedback="Too warm a colour."))
    text = writer.rewrite(replace(proposal(), failures=[row], in_one_call=True), "").messages[0]["content"]
    assert all(part in text for part in ("Row 1 of t", '"blue"', '"red"', "Too warm a colour."))


def test_a_small_optimizer_that_copied_the_prompt_is_not_shown_it_again():
    direct = replace(proposal(), in_one_call=True)
    first, again = (GuidedWriter().rewrite(replace(direct, rejected=why), "") for why in ("", "repeated"))
    assert ["Help." in request.messages[0]["content"] for request in (first, again)] == [True, False]
