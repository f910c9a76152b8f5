"""A local model that samples as the recipe says, and not as its own generation config does."""

from functools import cached_property

from transformers import GenerationConfig

from align.generate.config import CandidateSampling
from lmbase.chat.local import LocalModel
from lmbase.chat.requests import Request, Sampling
from lmbase.data.rows import Ids
from lmbase.data.templates import Template
from lmbase.generation import Sampler
from lmbase.models.hub import ModelSource
from lmbase.scoring.sampling import GenerationRequest


class CandidateModel(LocalModel):
    def __init__(self, source: ModelSource, template: Template, settings: CandidateSampling) -> None:
        super().__init__(source, template)
        self._filters = {"top_k": 0} | settings.filters  # Left unset, `top_k` would be 50.
        self.identity.append(self._filters)

    @cached_property
    def sampler(self) -> Sampler:
        config = self.scorer.model.generation_config
        tokens = {name: getattr(config, name) for name in ("bos_token_id", "eos_token_id", "pad_token_id")}
        # In place, because an adapter and its base model share this object.
        vars(config).update(vars(GenerationConfig(do_sample=True, **tokens, **self._filters)))
        return super().sampler

    def _generation_request(self, request: Request, prompt: Ids, sampling: Sampling) -> GenerationRequest:
        return super()._generation_request(request, prompt, sampling)._replace(uses_config=True)
