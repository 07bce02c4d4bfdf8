"""A model that is ready to use: weights on devices, and the tokenizer that goes with them."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import jax
from jax.sharding import Mesh

from t5x_like.data.config import TaskSpec
from t5x_like.data.tokenizers import Tokenizer
from t5x_like.errors import UserError
from t5x_like.interop.pretrained import Pretrained
from t5x_like.models.transformer import Params, Transformer
from t5x_like.progress import warn_once
from t5x_like.runtime.mesh import platform_of, use_mesh


@dataclasses.dataclass(frozen=True, eq=False)
class Model:
    module: Transformer
    params: Params
    tokenizer: Tokenizer
    mesh: Mesh
    # The special ids before and after the text of an input. A decoder that was trained here has its start token first.
    frame: tuple[tuple[int, ...], tuple[int, ...]]
    decoder_start: int  # What an encoder-decoder's decoder reads first, and what stands in for an empty input.
    generation: dict[str, Any] = dataclasses.field(default_factory=dict)  # Decoding settings that came with it.
    objective: str | None = None  # A run's, unless it learnt from inputs and targets.
    task: TaskSpec | None = None  # What it was finetuned for.

    @classmethod
    def trained_here(
        cls,
        module: Transformer,
        params: Params,
        tokenizer: Tokenizer,
        mesh: Mesh,
        inputs_end: bool | None = None,
        document_ends: bool = False,
    ) -> "Model":
        """A model that reads its inputs the way our layouts present them. See `outline_here`."""
        return cls.of(outline_here(module, tokenizer, inputs_end, document_ends), params, mesh)

    @classmethod
    def of(cls, outline: Pretrained, params: Params, mesh: Mesh) -> "Model":
        return cls(**outline._replace(params=params)._asdict(), mesh=mesh)

    @property
    def dtype(self) -> str:
        """The type that the model computes in, on its devices."""
        return self.module.config.dtype_on(platform_of(self.mesh)).name

    @contextlib.contextmanager
    def on_devices(self) -> Iterator[None]:
        """The model is traced inside this. An accelerator would otherwise round float32 products to fewer bits."""
        with use_mesh(self.mesh), contextlib.ExitStack() as precision:
            if self.dtype == "float32" and platform_of(self.mesh) != "cpu":
                precision.enter_context(jax.default_matmul_precision("highest"))
            yield

    def left_to_right(self) -> "Model":
        """An encoder that scores targets in order, by two-stream attention. Other models already do."""
        if self.module.architecture != "encoder" or self.module.config.two_stream:
            return self
        module = self.module.clone(config=dataclasses.replace(self.module.config, two_stream=True))
        return dataclasses.replace(self, module=module, frame=(self.frame[0], ()))  # The text goes on.

    def framed(self, ids: list[int]) -> list[int]:
        """An input's ids with their special tokens. Never empty, since a prediction needs a place to be made."""
        return [*self.frame[0], *ids, *self.frame[1]] or [self.decoder_start]

    def warn_of_head(self) -> None:
        """For whatever reads the tokens' logits."""
        if self.module.config.head:
            warn_once("This model has a task's head, and its tokens' logits were not trained with it. Use `predict`.")

    def check_window(self, length: int, what: str) -> None:
        window = self.module.config.max_positions
        if window is not None and length > window:
            raise UserError(f"{what} takes {length:,} tokens, and the model's window is {window:,}. Shorten it.")


def outline_here(
    module: Transformer, tokenizer: Tokenizer, inputs_end: bool | None = None, document_ends: bool = False
) -> Pretrained:
    """All but the weights of a model that was pretrained here.

    `inputs_end` says whether its data's inputs closed with the end token. It is None for plain text.
    With `document_ends`, that token meant the end of a document there, so no prompt may close with it.
    """
    vocabulary, (before, after) = tokenizer.vocabulary, tokenizer.frame
    if inputs_end is not None:
        before, after = (), (vocabulary.eos,) * inputs_end
    elif document_ends:
        before, after = (), ()
    if module.architecture in ("causal_decoder", "noncausal_decoder"):
        before, after = (vocabulary.start,), after if inputs_end else ()
    elif module.config.two_stream:
        before, after = (vocabulary.start if vocabulary.cls is None else vocabulary.cls,), after if inputs_end else ()
    elif module.architecture == "encoder" and vocabulary.cls is not None and vocabulary.sep is not None:
        before, after = (vocabulary.cls,), (vocabulary.sep,)
    return Pretrained(module, {}, tokenizer, (before, after), vocabulary.start, {})
