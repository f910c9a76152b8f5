"""The stages of an attribution run: make the labels, build the embedder, index the corpus, and measure the LDS.

The first process runs them. Any others work for it, by fine-tuning on subsets and by embedding rows.
"""

import logging
import time
from functools import cached_property
from pathlib import Path
from typing import Any

from align.config import stored_form
from align.training.gpu_fit import Fitting
from attribution.config import METHODS
from attribution.corpus import RawCorpus, plain_text, sample
from attribution.cost import estimate_stages
from attribution.embedder import Embedder
from attribution.explained import ExplainedModel
from attribution.index.queries import style_of
from attribution.index.storage import EMBED, Index
from attribution.labels import lds
from attribution.labels.label_set import LabelSet
from attribution.labels.labelling import LABEL, QUERIES
from attribution.methods.base import BuildContext, load_embedder, method_class
from attribution.setup import AttributionSetup
from lmbase.data.stats import masks, statistics_of, summarize, summarize_text
from lmbase.jobs import Job
from lmbase.models.loading import load_tokenizer
from lmbase.progress import Progress, duration
from lmbase.runs import ENCODER, INDEX, LABELS, RunWriter

log = logging.getLogger(__name__)
_EXAMPLES = 3


class AttributionJob(Job):
    def __init__(self, explained: ExplainedModel, raw: RawCorpus, *, keeps_linear_head: bool) -> None:
        self._setup = setup = AttributionSetup(explained, raw, keeps_linear_head=keeps_linear_head)
        self._recipe, self._corpus, self.model_fingerprint = setup.recipe, setup.corpus, setup.model_fingerprint
        self.stored_recipe, self.data_record = stored_form(setup.recipe), {"train": setup.corpus.as_json()}
        self.worker_functions = {
            LABEL: lambda index: setup.labeller.measure(index),
            EMBED: lambda answers: self._stored_embedder.embed_counting(answers),
        }

    @cached_property
    def _stored_embedder(self) -> Embedder:
        return load_embedder(self._recipe, Path(self._recipe.output) / ENCODER, self._recipe.trust_remote_code)

    def begin(self) -> None:
        self._corpus.data_report.show()
        if held_out := len(self._corpus.data_report.rows) - len(self._corpus.rows):
            log.info(f"The explained run did not train on {held_out} of these rows, so they score 0")
        if stages := estimate_stages(self._setup):
            log.info("Estimated cost:" + "".join(f"\n  {duration(s['seconds'])} for {s['what']}" for s in stages))

    def run(self, folder: RunWriter, progress: Progress) -> dict[str, Any]:
        started, setup, recipe, corpus = time.monotonic(), self._setup, self._recipe, self._corpus
        is_built = (folder.path / ENCODER).exists()
        folder.rewind_log(recipe.fit.max_steps + 1 if is_built else 0)
        folder.log("started")
        self._record_style(folder)
        label_set = LabelSet(corpus, setup.plan, setup.labeller.make(folder, progress)) if recipe.subsets else None
        for name in () if label_set else (LABELS, QUERIES):  # A failed run of another recipe may have left them.
            folder.remove(name)
        context = BuildContext(setup, label_set, folder, folder.path / ENCODER, progress)
        embedder = self._stored_embedder if is_built else self._build(context)
        index = Index.create(folder.path / INDEX, embedder, corpus.weighting)
        index.add(corpus, progress)
        metrics: dict[str, Any] = {"index": {"rows": len(corpus.rows)}, "verdict": lds.UNMEASURED}
        metrics["examples"] = self._examples(index, embedder)
        if label_set:
            metrics["lds"] = label_set.evaluate({recipe.method: embedder} | self._baselines(context), progress)
            metrics["verdict"] = lds.verdict(metrics["lds"]["methods"]) + lds.REUSED * setup.reuses_encoder
        return metrics | {"seconds": round(time.monotonic() - started, 3)}

    def _build(self, context: BuildContext) -> Embedder:
        with context.run.new_folder(ENCODER) as path:
            path.mkdir()
            embedder = method_class(self._recipe.method).build(context._replace(folder=path))
            embedder.save(path)
        return embedder

    def _baselines(self, context: BuildContext) -> dict[str, Embedder]:
        """The untrained encoder is skipped if the recipe's is already trained, as its base may not be at hand."""
        return {
            name: method_class(name).build(context)
            for name, info in METHODS.items()
            if info.is_baseline and name != self._recipe.method
            if not (info.uses_encoder and self._setup.reuses_encoder)
        }

    def _examples(self, index: Index, embedder: Embedder) -> list[dict[str, Any]]:
        """For the report: a few of the corpus's own answers, each with the other rows that support it most."""
        examples = []
        for number in sample(list(self._corpus.rows), _EXAMPLES, f"{self._recipe.seed} examples"):
            answer, others = self._corpus.answers([number])[0], index.is_indexed.copy()
            others[number] = False
            if others.any():
                rows = index.top_rows(index.scores(embedder.embed([answer]))[0], others, _EXAMPLES)
                examples.append(plain_text(answer).as_json() | {"most": rows})
        return examples

    def _record_style(self, folder: RunWriter) -> None:
        is_chat = self._corpus.data_report.uses_template
        folder.record(paths={"style": style_of(self._setup.sampled_answers(100), is_chat=is_chat)})

    def inspect(self, shown: int) -> dict[str, Any]:
        setup, corpus, rows = self._setup, self._corpus, list(self._corpus.rows.values())
        found: dict[str, Any] = {"masks": [], "estimates": {"stages": estimate_stages(setup)}}
        if not rows[0].sequences:  # No tokenizer has read them.
            summaries = list(map(summarize_text, rows, map(corpus.example, corpus.rows)))
            return found | {"findings": {"train": statistics_of(summaries, None, "characters")}}
        found["masks"] = masks(rows[:shown], load_tokenizer(setup.model, corpus.config.chat_template))
        if setup.fine_tunes:
            found["estimates"] |= Fitting(setup.training, rows).estimates()
        return found | {"findings": {"train": statistics_of(list(map(summarize, rows)), None, "tokens")}}

    def write_stub(self, folder: RunWriter) -> dict[str, Any]:
        self._record_style(folder)
        if self._recipe.method_info.trains_encoder:
            (folder.path / ENCODER).mkdir()
            folder.write_json(f"{ENCODER}/config.json", {"airrep": {}})
        return {"index": {"rows": len(self._corpus.rows)}}
