"""The requests for a small optimizer. They are short, and each reply is prefilled and stopped after one line."""

import re
from collections.abc import Sequence
from statistics import fmean

from lmbase.chat.requests import Reply, Request, Stop
from lmbase.data.messages import turn
from lmbase.tasks import slots
from lmbase.tasks.metrics import Grade
from lmbase.tasks.quoting import quoted
from prompts.edits import appended, sentences
from prompts.writers.base import GradedRow, ProposalRequest, UnusableReply

_SHOWN = 3  # rows in a request
_SHORT_ANSWER = 3  # words


class GuidedWriter:
    """A small model tends to lose placeholders and rules.

    So it writes only the instruction that follows the input, and only adds a sentence to a protected prompt.
    """

    def analysis(self, proposal: ProposalRequest) -> Request:
        unparsed = [f.grade for f in proposal.failures if f.grade.answer is None and f.grade.case.targets]
        if len(unparsed) >= len(proposal.failures) / 3:
            targets = [target for failure in proposal.failures for target in failure.grade.case.targets[:1]]
            return self._format_analysis(unparsed, targets)
        failures = "\n\n".join(
            f"Question: {quoted(failure.message, 200)}\n"
            f"Assistant's reply: {quoted(failure.grade.reply.spoken, 120)}"
            + "".join(f"\nExpected reply: {quoted(target, 80)}" for target in failure.grade.case.targets[:1])
            + f"\nFeedback: {quoted(failure.grade.feedback, 120)}" * bool(failure.grade.feedback)
            for failure in proposal.failures[:_SHOWN]
        )
        text = (
            f"An assistant gave these bad replies.\n\n{failures}\n\n"
            "In one short sentence, give it a rule for all its future replies."
        )
        return Request([turn("user", text)], opening="The assistant should always", stop=_SENTENCE)

    def _format_analysis(self, unparsed: Sequence[Grade], targets: Sequence[str]) -> Request:
        """For replies that could not be parsed.

        It shows no questions, and pairs no reply with its target, or the model would solve those rows and state
        no rule.
        """
        replies = "".join(f"\n{quoted(grade.reply.spoken, 120)}" for grade in unparsed[:_SHOWN])
        text = (
            f"An assistant's replies were rejected, because they hold no answer:{replies}\n\n"
            f"Accepted replies are {_form(targets)}\n\n"
            "In one short sentence, give the assistant a rule for all its future replies."
        )
        return Request([turn("user", text)], opening="The assistant should always answer", stop=_SENTENCE)

    def read_analysis(self, request: Request, reply: Reply) -> str:
        return "" if request.stop is _QUOTE else (request.opening + reply.text).partition("\n")[0].strip()

    def rewrite(self, proposal: ProposalRequest, analysis: str) -> Request:
        evidence = _evidence(proposal) if proposal.in_one_call else f"Advice: {analysis}"
        shown = slots.fill(proposal.parent.text, dict.fromkeys(proposal.slots, "...")).strip()
        opening = 'Instruction: "' if proposal.task else 'System prompt: "You'
        if proposal.examples:
            text = f"{proposal.shown_examples(120)}\n\n"
            text += "Write one short instruction that turns each input into its answer."
        elif proposal.protected:
            text = f"An assistant has these instructions: {quoted(shown, 800)}\n{evidence}\n\n"
            text += "Add one short sentence that tells the assistant exactly how to reply."
            opening = 'New sentence: "Always'
        elif proposal.task:
            aim = "gets the right replies" if proposal.in_one_call else "follows the advice"
            text = f"An assistant gets a text with this instruction: {quoted(shown, 400)}\n{evidence}\n\n"
            text += f"Rewrite the instruction so that it {aim}. Keep it short, and keep its question."
        elif proposal.in_one_call:
            # A small model often copies a good prompt, so it does not see it in the next attempt.
            known = f"has this system prompt: {quoted(proposal.system, 400)}"
            text = f"An assistant {'needs a system prompt.' if proposal.rejected == 'repeated' else known}\n"
            text += f"{evidence}\n\n"
            text += "Write a short new system prompt that tells the assistant its job and exactly how to reply."
        else:
            text = f"Old system prompt: {quoted(proposal.system, 400)}\nNew rule: {analysis}\n\n"
            text += "Write a short new system prompt that tells the assistant this rule, with all its details."
        return Request([turn("user", text)], opening=opening, stop=_QUOTE)

    def read_prompt(self, proposal: ProposalRequest, request: Request, reply: Reply) -> str:
        written = request.opening.partition('"')[2] + reply.text
        if reply.cut_off and "\n" not in written:  # A server does not stop at the end of the line.
            written = " ".join(sentences(written)[:-1]) if proposal.in_one_call else ""
            if not written:
                raise UnusableReply("cut_off")
        written = written[: closed.start()] if (closed := _CLOSED.search(written)) else written
        written = written.partition("\n")[0].replace('\\"', '"')  # It copies the escapes of the quoted texts.
        if proposal.protected:
            return appended(proposal.parent.text, written)
        if not proposal.task or not written.strip():
            return written
        fields = [f"{slot}: " * (len(proposal.slots) > 1) + f"{{{slot}}}" for slot in proposal.slots]
        return "\n".join(fields) + "\n\n" + written.strip()


def _evidence(proposal: ProposalRequest) -> str:
    """One wrong reply, then inputs with their right replies. Shown more wrong replies, the model imitates them."""
    first = proposal.failures[0].grade
    parts = [
        f"It gave wrong replies such as {quoted(first.reply.spoken, 120)}."
        + f"\nFeedback: {quoted(first.feedback, 160)}" * bool(first.feedback),
        *map(_right_reply, proposal.failures[:_SHOWN]),
    ]
    targets = [text for row in (*proposal.failures, *proposal.successes) for text in row.grade.case.targets[:1]]
    if targets and _words(targets) <= _SHORT_ANSWER:
        parts.append(f"Right replies are {_form(targets)}")
    return "\n\n".join(parts)


def _right_reply(row: GradedRow) -> str:
    """What is known of it: the target, or else the rubric or the metric's feedback."""
    case = row.grade.case
    known = {"Right reply": next(iter(case.targets), ""), "Rubric": case.rubric, "Feedback": row.grade.feedback}
    lines = [f"{name}: {quoted(text, 160)}" for name, text in known.items() if text]
    return "\n".join([f"User: {quoted(row.message, 200)}", *lines[:1]])


def _form(targets: Sequence[str]) -> str:
    expected = ", ".join(quoted(target, 80) for target in list(dict.fromkeys(targets))[: 2 * _SHOWN])
    return f"{'one word' if (words := _words(targets)) == 1 else f'{words} words'} long, such as: {expected}"


def _words(targets: Sequence[str]) -> int:
    return round(fmean(len(target.split()) for target in targets))


_CLOSED = re.compile(r'(?<=[.!?])"|"\s*(?:\n|\Z)')
_QUOTE = Stop("quote", lambda reply: "\n" in reply or reply.endswith(('."', '!"', '?"')))
_SENTENCE = Stop("sentence", lambda reply: "\n" in reply or reply.endswith((".", '."')))
