"""Any of our models as a model of lm-evaluation-harness. It needs the `harness` extra."""

import collections
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from t5x_like.errors import UserError
from t5x_like.inference.generation import Options, generate_tokens
from t5x_like.inference.loading import load
from t5x_like.inference.model import Model
from t5x_like.inference.requests import context as decoder_context
from t5x_like.inference.scoring import Request, Score, score_tokens
from t5x_like.inference.stop_strings import cut
from t5x_like.progress import log, progress

try:
    from lm_eval.api.instance import Instance
    from lm_eval.api.model import LM
    from lm_eval.api.registry import register_model
    from lm_eval.models.utils import normalize_gen_kwargs
    from lm_eval.utils import get_rolling_token_windows, make_disjoint_window
except ImportError as error:
    raise UserError(f"This needs lm-evaluation-harness ({error}). Run: pip install 't5x_like[harness]'") from error

_MAX_LENGTH, _NEW_TOKENS = 2048, 256  # The harness's own defaults.
_SCORED_AT_ONCE, _GENERATED_AT_ONCE = 4096, 256  # The harness's cache is written after each such part.
_OUR_NAMES = {
    "num_beams": "beams",
    "no_repeat_ngram_size": "no_repeat_ngram",
    "length_penalty": "length_penalty",
    "min_new_tokens": "min_new_tokens",
    "seed": "seed",
}


@register_model("t5x_like")
class HarnessModel(LM):
    """`pretrained` is a Model, or what `load` takes with `step`, `mesh` and `dtype`.

    `max_length` is the most tokens that a stack reads. Longer contexts lose their first tokens, as in the harness.
    """

    def __init__(
        self,
        pretrained: Model | str | Path,
        *,
        step: int | None = None,
        mesh: str = "",
        dtype: str | None = None,
        max_length: int | None = None,
        batch_tokens: int | None = None,
        seed: int = 0,
        batch_size: object = None,  # The harness passes these three to every model. Rows are packed by tokens here,
        max_batch_size: object = None,  # and the mesh places them.
        device: object = None,
    ) -> None:
        super().__init__()
        self.model = pretrained if isinstance(pretrained, Model) else load(pretrained, step=step, mesh=mesh, dtype=dtype)
        self.max_length = max_length or self.model.module.config.max_positions or _MAX_LENGTH
        self.model.check_window(self.max_length, "A row of max_length")
        self.truncated = 0  # Requests whose context was cut.
        self._batch_tokens, self._seed = batch_tokens, seed
        self._architecture = self.model.module.architecture
        self._room = self.max_length - sum(map(len, self.model.frame))

    def loglikelihood(self, requests: list[Instance]) -> list[tuple[float, bool]]:
        scores: list[tuple[float, bool]] = []
        with progress("Log-likelihoods", len(requests)) as advance:
            for start in range(0, len(requests), _SCORED_AT_ONCE):
                pairs = [request.args for request in requests[start : start + _SCORED_AT_ONCE]]
                for pair, score in zip(pairs, self._score(self._encode(pairs)), strict=True):
                    scores.append((score.logprob, score.greedy))
                    self.cache_hook.add_partial("loglikelihood", pair, scores[-1])
                advance(len(pairs))
        return scores

    def loglikelihood_rolling(self, requests: list[Instance]) -> list[float]:
        if self._architecture == "encoder":
            raise UserError("An encoder gives a document no likelihood. Choose other tasks, or a model with a decoder.")
        documents = self.model.tokenizer.encode_batch([request.args[0] for request in requests])
        owners, windows = [], []
        for owner, ids in enumerate(documents):
            found = map(make_disjoint_window, get_rolling_token_windows(ids, -1, max(self._room, 1), context_len=1))
            for number, (before, window) in enumerate(found):
                owners.append(owner)
                windows.append((before if number else [], window))  # The first follows the model's own start.
        totals = [0.0] * len(requests)
        for owner, score in zip(owners, self._score(windows), strict=True):
            totals[owner] += score.logprob
        return totals

    def generate_until(self, requests: list[Instance]) -> list[str]:
        alike = collections.defaultdict(list)
        for index, request in enumerate(requests):
            alike[json.dumps(request.args[1], sort_keys=True)].append(index)
        texts = [""] * len(requests)
        for settings, indices in alike.items():
            options = _options(json.loads(settings), self._seed)
            seed = options["seed"] or 0
            for start in range(0, len(indices), _GENERATED_AT_ONCE):
                part = indices[start : start + _GENERATED_AT_ONCE]
                options["seed"] = seed + start  # Repeats of a prompt must differ, in whichever parts they fall.
                for index, text in zip(part, self._generate([requests[i].args[0] for i in part], options), strict=True):
                    texts[index] = text
                    self.cache_hook.add_partial("generate_until", requests[index].args, text)
        return texts

    def get_model_info(self) -> dict[str, Any]:
        """The harness adds this to its results."""
        return {"architecture": self._architecture, "max_length": self.max_length, "truncated": self.truncated}

    def _encode(self, pairs: Sequence[tuple[str, str]]) -> list[tuple[list[int], list[int]]]:
        """The harness's rules: a space belongs to the word after it, and a decoder's text is tokenised whole."""
        encode = self.model.tokenizer.encode_batch
        contexts = [context.rstrip() for context, _ in pairs]
        texts = [(context + text)[len(kept) :] for (context, text), kept in zip(pairs, contexts, strict=True)]
        before, after = encode(contexts), encode(texts)
        if self._architecture in ("causal_decoder", "noncausal_decoder"):
            wholes = encode([context + text for context, text in pairs])
            # A continuation that merges into the context's last token would be left with nothing, and always win.
            after = [whole[len(ids) :] or apart for whole, ids, apart in zip(wholes, before, after, strict=True)]
        return list(zip(before, after, strict=True))

    def _score(self, pairs: Sequence[tuple[list[int], list[int]]]) -> list[Score]:
        # A decoder never reads its last label, and an encoder has a mask for each one.
        beside = [
            {"encoder_decoder": 0, "encoder": len(ids)}.get(self._architecture, len(ids) - 1) for _, ids in pairs
        ]
        sharing = collections.defaultdict(list)
        for index, context in enumerate(self._fitted([context for context, _ in pairs], beside)):
            sharing[tuple(context)].append(index)
        requests = [Request(context, [pairs[i][1] for i in indices]) for context, indices in sharing.items()]
        found = score_tokens(self.model, requests, batch_tokens=self._batch_tokens)
        scores = {i: s for part in zip(sharing.values(), found, strict=True) for i, s in zip(*part, strict=True)}
        return [scores[index] for index in range(len(pairs))]

    def _generate(self, prompts: list[str], options: Options) -> list[str]:
        beside = 0 if self._architecture == "encoder_decoder" else options["max_new_tokens"] or 0
        inputs = self._fitted(self.model.tokenizer.encode_batch(prompts), [beside] * len(prompts))
        decode, texts = self.model.tokenizer.decode, []
        for ids, new in zip(inputs, generate_tokens(self.model, inputs, **options), strict=True):
            before = decoder_context(self.model, ids)  # Decoded alone, a continuation can lose its leading space.
            texts.append(cut(decode(before + new)[len(decode(before)) :], options["stop"] or []))
        return texts

    def _fitted(self, contexts: Sequence[list[int]], beside: Sequence[int]) -> list[list[int]]:
        """Frames each context, cut so that `beside` more tokens fit in its row."""
        fitted, cuts = [], 0
        for ids, others in zip(contexts, beside, strict=True):
            extra = max(len(ids) + others - self._room, 0)
            if len(framed := self.model.framed(ids[extra:])) + others > self.max_length:
                raise UserError(
                    f"A continuation of about {others:,} tokens leaves no room for its context in max_length "
                    f"({self.max_length:,}). Raise max_length if the model allows, or lower the task's max_gen_toks."
                )
            fitted.append(framed)
            cuts += bool(extra)
        if cuts:
            log.warning(f"Contexts that lose their first tokens to fit max_length ({self.max_length:,}): {cuts:,}.")
        self.truncated += cuts
        return fitted


def _options(task_settings: dict[str, Any], seed: int) -> Options:
    """A task's generation settings, which have transformers' names, as ours."""
    settings: dict[str, Any] = dict(normalize_gen_kwargs(task_settings, _NEW_TOKENS))
    options: Any = {"stop": list(filter(None, settings.pop("until"))), "max_new_tokens": settings.pop("max_gen_toks")}
    sampling = {name: settings.pop(name, None) for name in ("temperature", "top_p")}
    top_k = settings.pop("top_k", 0)
    if settings.pop("do_sample"):
        options |= sampling | {"temperature": sampling["temperature"] or 1, "top_k": top_k if top_k > 0 else None}
    if lacking := sorted(settings.keys() - _OUR_NAMES.keys()):
        log.warning(f"The task's {', '.join(lacking)} cannot be applied, so its text may differ from elsewhere.")
    return options | {"seed": seed} | {ours: settings[name] for name, ours in _OUR_NAMES.items() if name in settings}
