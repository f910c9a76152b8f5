"""GEPA 0.1.4 with parallel proposals, on Trimtab's rows, models, metrics and reply cache."""

from contextlib import suppress

import gepa
from gepa.core.adapter import EvaluationBatch
from gepa.strategies.proposal_sampling import IndependentSampling

from lmbase.chat.calls import open_replies
from lmbase.chat.config import ChatModelConfig
from lmbase.chat.requests import Request
from lmbase.data.messages import turn
from lmbase.tasks.grading import Grader
from prompts.config import DEFAULT_SYSTEM_PROMPT, PromptSettings
from prompts.lineage import Lineage
from prompts.roles import ModelRoles
from prompts.splits import split_tasks
from prompts.strategies.cells import interleaved, trials_of
from prompts.writers.base import ProposalRequest, UnusableReply
from prompts.writers.guided import GuidedWriter

PARALLEL_PROPOSALS = 4
# GEPA gets the help that a small optimizer gets from Trimtab: a short request that ends in the same sentence, a
# prefilled reply, the whole sentences of a truncated one, and another try if there is none.
REFLECTION = (
    "An assistant has this system prompt: <curr_param>\n\nHere are its replies, with feedback.\n\n<side_info>"
    "Write a short new system prompt that tells the assistant its job and exactly how to reply."
)


class Adapter:
    """As GEPA's default adapter, but a batch's replies are generated together."""

    propose_new_texts = None

    def __init__(self, grader):
        self._grader = grader

    def evaluate(self, batch, candidate, capture_traces=False):
        trials = [trials_of(candidate["system"], [cell])[0] for cell in batch]
        grades = [grade for [grade] in self._grader.grade(trials, "")]
        traces = list(zip(batch, grades, strict=True)) if capture_traces else None
        return EvaluationBatch([grade.reply.text for grade in grades], [grade.score for grade in grades], traces)

    def make_reflective_dataset(self, candidate, evaluated, components):
        return {
            "system": [
                {
                    "Inputs": cell.split.task.shown(cell.prompt, cell.case),
                    "Generated Outputs": grade.reply.text,
                    "Feedback": _feedback(grade),
                }
                for cell, grade in evaluated.trajectories
            ]
        }


def _feedback(grade):
    if grade.score == 1:
        return "Right."
    if grade.feedback:
        return f'{grade.feedback} The expected reply is: "{grade.case.targets[0]}".'
    return f'Wrong. The expected reply is one word long: "{grade.case.targets[0]}".'


class Reflector:
    def __init__(self, optimizer, seed):
        self._optimizer, self._seed, self._writer = optimizer, seed, GuidedWriter()
        self._proposal = ProposalRequest(Lineage().start("", None, ""), None, "", 0, in_one_call=True)

    def __call__(self, text):
        return self.batch_complete([[turn("user", text)]])[0]

    def batch_complete(self, chats, **_):
        written = {}
        while pending := [index for index in range(len(chats)) if index not in written]:
            draw = f"gepa {self._seed} {self._optimizer.usage['calls']}"
            asked = [Request(chats[index], f"{draw} {index}", opening='System prompt: "You') for index in pending]
            for index, request, reply in zip(pending, asked, self._optimizer.ask(asked), strict=True):
                if reply.failure:  # GEPA would catch an ordinary exception, and return its seed.
                    raise SystemExit(reply.failure)
                with suppress(UnusableReply):
                    written[index] = f"```\n{self._writer.read_prompt(self._proposal, request, reply)}\n```"
        return [written[index] for index in range(len(chats))]


class Silent:
    def log(self, message):
        pass


def search(source, models, cache, seed, calls, validation_rows, rows):
    """Returns its prompt and its calls. It checks the limit only between iterations, so it exceeds it.

    Its validation set is the first `validation_rows` of Trimtab's, and it learns from all the other training rows.
    """
    splits, _ = split_tasks(source, [], PromptSettings(seed=seed, search={"rows": rows}))
    validation = interleaved(splits, "validation")[:validation_rows]
    held_out = {id(cell.case) for cell in validation}
    train = [cell for cell in interleaved(splits, "train") if id(cell.case) not in held_out]
    roles = ModelRoles({role: ChatModelConfig(**model) for role, model in models.items()}, source, guided=True)
    with open_replies(cache) as database:
        base, optimizer = roles.callers(database).values()
        result = gepa.optimize(
            seed_candidate={"system": DEFAULT_SYSTEM_PROMPT},
            trainset=train,
            valset=validation,
            adapter=Adapter(Grader(base, None, lambda *_: None)),
            reflection_lm=Reflector(optimizer, seed),
            reflection_prompt_template=REFLECTION,
            sampling_strategy=IndependentSampling(PARALLEL_PROPOSALS),
            stop_callbacks=lambda state: base.usage["calls"] >= calls,
            logger=Silent(),
            seed=seed,
        )
    return result.best_candidate["system"], base.usage["calls"], optimizer.usage["calls"]
