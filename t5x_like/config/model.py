"""Every choice that the one stack offers. The defaults are T5 1.1's block."""

import dataclasses
import itertools
import math
from typing import Any, Literal

import ml_dtypes
import numpy as np

from t5x_like.config.schema import options_field, unset
from t5x_like.errors import UserError, at_least

DropoutSite = Literal["embeddings", "attention", "hidden", "residual", "output"]
DenseLayer = Literal["query", "key", "value", "out", "gate", "up", "down", "transform"]

# Fields that say how a model runs or starts, and not what function its weights compute.
RUN_TIME_FIELDS = (
    *("init", "init_std", "dropout", "dropout_sites", "dropout_shared"),
    *("dtype", "remat", "scan", "attention", "two_stream", "diffusion"),
    *("balance_loss", "router_z_loss"),
)


@dataclasses.dataclass(frozen=True)
class HeadConfig:
    """A task's head. It reads the hidden states at a batch's `scored_at`."""

    outputs: int = 0  # 0 gives the state itself, as an embedding.
    # Which token stands for a text. With "mean" all do, and an encoder-decoder uses its encoder alone.
    pooling: Literal["first", "last", "mean"] = "first"
    # A dense layer first, as BERT's pooler is. transform has the model's activation and then its norm, as ModernBERT's.
    hidden: Literal["none", "tanh", "relu", "transform"] = "none"
    bias: bool = True
    delimiters: bool = False  # GPT-1's start, delimiter and extract tokens, which follow the vocabulary's ids.


@dataclasses.dataclass(frozen=True)
class ModelConfig:
    """Describes a model's size, layers and precision. It is a config's `model`."""

    layers: int = 2  # The number of layers in each stack.
    encoder_layers: int | None = None  # For an encoder-decoder whose two stacks differ.
    width: int = 64  # The hidden size (d_model).
    heads: int = 4  # The number of attention heads.
    # Heads of keys and values. Fewer than `heads` is grouped-query attention (GQA), and 1 is multi-query.
    kv_heads: int | None = None
    head_size: int | None = None  # The size of each head. None is width / heads.
    mlp_size: int = 128  # The hidden size of the feed-forward block (d_ff), or of each expert.
    # The embedding's rows. None is the tokenizer's size, rounded up to a multiple of 128.
    vocab_size: int | None = None

    # A registered mixer, or a pattern such as "mamba,mamba,full" that repeats down each stack.
    mixer: str = unset("full")
    window: int = unset(256)  # A window layer sees tokens less than this far away.
    # Each example's first tokens, which in a window layer see and are seen from any distance.
    global_tokens: int = unset(0)
    stride: int = unset(64)  # A strided layer sees tokens less than this far away, and those a multiple of it away.
    random_features: int = unset(64)  # Performer's random features for each head.
    state_size: int = unset(16)  # The size of the state of each channel, in Mamba and S4.
    conv_size: int = unset(4)  # The width of Mamba's convolution.
    expansion: int = unset(2)  # Mamba has so many times `width` channels.

    # A registered block (dense, experts, none), or a pattern. Empty is experts if there are any, or else dense.
    feed_forward: str = unset("")
    experts: int = unset(0)  # The experts in each layer of a mixture of experts (MoE).
    experts_per_token: int = unset(1)  # How many experts a token takes: 1 is Switch's routing, and 2 is Mixtral's.
    # Whether a token's gates add up to 1. None is true for two experts a token or more.
    normalise_gates: bool | None = None
    balance_loss: float = 0.01  # The weight of the router's load-balancing loss.
    router_z_loss: float = 0.001  # The weight of the router's z-loss.

    norm: Literal["rms", "layer"] = "rms"  # RMSNorm or LayerNorm.
    # pre is before each layer and at the stack's end, and post is after each residual sum. sandwich is pre, with one
    # more on each layer's output, as in Gemma 2.
    norm_place: Literal["pre", "post", "sandwich"] = "pre"
    norm_epsilon: float = 1e-6  # The epsilon of every norm.
    # Of the feed-forward block. gelu and geglu_exact are exact, and geglu uses the tanh form.
    activation: Literal["relu", "gelu", "gelu_tanh", "geglu", "swiglu", "geglu_exact"] = "geglu"
    biases: bool = False  # Gives every dense layer of the stack a bias.
    scale_attention: bool = False  # Divides attention logits by sqrt(head_size). T5 starts with small queries instead.

    # The position encoding. relative is T5's bias.
    positions: Literal["relative", "learned", "sinusoidal", "rope", "alibi", "none"] = "relative"
    max_positions: int | None = None  # The context length. Learned positions need one, and None sets no limit.
    # One bias table for each layer, and not one for a stack. None is true in the two decoders alone.
    relative_per_layer: bool | None = False
    relative_buckets: int = 32  # The number of buckets of the relative bias.
    relative_max_distance: int = 128  # The distance from which the relative bias is constant.
    rope_base: float = 10_000.0  # RoPE's base (theta).

    token_types: int = 0  # The number of BERT's segment embeddings.
    scale_embeddings: bool = False  # Multiplies the embeddings by sqrt(width).
    embedding_norm: bool = False  # Adds a norm after the positions are added to the embeddings.
    tie_embeddings: bool = True  # Uses the embedding as the output layer.
    scale_tied_logits: bool = True  # Divides tied logits by sqrt(width).
    output_transform: bool = False  # BERT's dense layer and norm before the logits.
    output_bias: bool = False  # Gives the logits a bias.
    next_sentence: bool = False  # BERT's pooler and two-way classifier. A run sets it if its objective has the labels.
    # An encoder predicts targets in order, through queries that follow its text. See objectives/two_stream.py.
    two_stream: bool = False

    head: HeadConfig | None = None  # A task's head. A run sets it from finetune.kind.
    lora_rank: int = 0  # The rank of LoRA. Above 0, only the adapters and any head are trained.
    lora_alpha: float = 16.0  # LoRA's update is scaled by alpha / rank.
    lora_targets: tuple[str, ...] = ("query", "value")  # The dense layers that get LoRA.
    prompt_tokens: int = unset(0)  # Prompt tuning: learned embeddings that open every input, and count in its length.
    # Layers of a new encoder in the place of the encoder's embeddings, as in BART's translation.
    source_layers: int = unset(0)

    # How the weights start. gpt2 shrinks the residual outputs with depth.
    init: Literal["t5", "normal", "truncated_normal", "gpt2", "xavier"] = "t5"
    init_std: float = 0.02  # The standard deviation for normal, truncated_normal and gpt2.
    dropout: float = 0.0  # The dropout rate.
    # Where dropout applies.
    dropout_sites: tuple[DropoutSite, ...] = ("embeddings", "attention", "hidden", "residual", "output")
    dropout_shared: bool = True  # Uses one dropout mask along the length, as T5 does.

    # The type of activations; weights are float32. auto is mixed precision (bfloat16) except on a CPU.
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    # Activation checkpointing: dots recomputes all but the matrix products, and full recomputes whole layers.
    remat: Literal["none", "dots", "full"] = "none"
    scan: bool = False  # Compiles one layer, or one period of a pattern, for all. Checkpoints are the same either way.
    # The attention kernel for training, such as fused (flash attention). Inference uses the reference.
    attention: Literal["auto", "fused", "cudnn", "cudnn_causal", "reference"] = "auto"
    mixer_args: dict[str, Any] = options_field()  # Options of the mixers. Each takes those that it declares.
    # Options of the feed-forward blocks. Each takes those that it declares.
    feed_forward_args: dict[str, Any] = options_field()
    # Stretches RoPE to a longer context. linear slows every frequency by rope_factor, and llama3 only the low ones.
    rope_scaling: Literal["none", "linear", "llama3"] = dataclasses.field(default="none", kw_only=True)
    # How many times slower a scaled frequency turns.
    rope_factor: float = dataclasses.field(default=8.0, kw_only=True)
    # For llama3: the context length before it was stretched.
    rope_original_positions: int = dataclasses.field(default=8192, kw_only=True)
    # For llama3: a frequency that makes fewer turns in that context is scaled in full.
    rope_low_turns: float = dataclasses.field(default=1.0, kw_only=True)
    # For llama3: a frequency that makes more turns in that context is left as it is.
    rope_high_turns: float = dataclasses.field(default=4.0, kw_only=True)
    # QK-norm: an RMSNorm on each head's queries and keys, before RoPE. The logits are then always scaled.
    qk_norm: bool = dataclasses.field(default=False, kw_only=True)
    # muP: the width at which the learning rate was tuned, so that it suits this width too. None is no muP.
    base_width: int | None = dataclasses.field(default=None, kw_only=True)
    # An encoder scores text by the bound of masked diffusion, and generates by unmasking. Its objective sets this.
    diffusion: bool = dataclasses.field(default=False, kw_only=True)
    # A registered head with weights and a loss of its own, such as ELECTRA's. Finetuning drops it.
    pretraining_head: str = dataclasses.field(default="", kw_only=True)
    # The options of that head.
    pretraining_head_args: dict[str, Any] = options_field()
    # The mixer and the feed-forward block both read the block's input, as in GPT-NeoX. Each has its own norm.
    parallel_residual: bool = dataclasses.field(default=False, kw_only=True)
    # The dense layers that have a bias even without `biases`. Qwen 2's are query, key and value.
    biased_layers: tuple[DenseLayer, ...] = dataclasses.field(default=(), kw_only=True)
    # Whether a LayerNorm has a bias.
    norm_bias: bool = dataclasses.field(default=True, kw_only=True)
    # An RMSNorm multiplies by 1 + its weight, which starts at 0, as in Gemma.
    zero_centered_norm: bool = dataclasses.field(default=False, kw_only=True)
    # Whether a stack's first mixer has a norm before it. ModernBERT's has only `embedding_norm`.
    first_norm: bool = dataclasses.field(default=True, kw_only=True)
    # Partial RoPE: the share of each head's features that turn. They are the first ones.
    rope_fraction: float = dataclasses.field(default=1.0, kw_only=True)
    # RoPE's base in window layers, which then get no rope_scaling. None gives them the RoPE of the other layers.
    window_rope_base: float | None = dataclasses.field(default=None, kw_only=True)
    # The window of an encoder-decoder's encoder, if it is not `window`.
    encoder_window: int | None = dataclasses.field(default=None, kw_only=True)
    # Divides attention logits by the square root of this, and not of head_size. It is Gemma's query_pre_attn_scalar.
    attention_scale_size: float | None = dataclasses.field(default=None, kw_only=True)
    # Soft capping: a product of a query and a key becomes cap * tanh(product / cap). Flash attention cannot do it.
    attention_soft_cap: float | None = dataclasses.field(default=None, kw_only=True)
    # Soft capping of the logits of tokens.
    logit_soft_cap: float | None = dataclasses.field(default=None, kw_only=True)
    # Whether an encoder-decoder's two stacks read one embedding. If not, the decoder's is the one that can be tied.
    share_embeddings: bool = dataclasses.field(default=True, kw_only=True)

    def __post_init__(self) -> None:
        sizes = ("layers", "encoder_layers", "width", "heads", "kv_heads", "head_size", "mlp_size", "vocab_size")
        for name in (*sizes, "max_positions", "base_width", "encoder_window"):
            if (value := getattr(self, name)) is not None and value < 1:
                raise UserError(f"model.{name} is {value}. It must be at least 1.")
        at_least(0, self, "model.", "token_types", "global_tokens", "experts", "balance_loss", "router_z_loss")
        at_least(0, self, "model.", "lora_rank", "prompt_tokens", "source_layers")
        at_least(1, self, "model.", "window", "stride", "random_features", "state_size", "conv_size", "expansion")
        at_least(1, self, "model.", "experts_per_token")
        self._check_layers()
        self._check_norms()
        rope = ("rope_base", "window_rope_base", "rope_factor", "rope_original_positions")
        logits = ("attention_scale_size", "attention_soft_cap", "logit_soft_cap")
        for name in ("norm_epsilon", *rope, *logits, "init_std", "lora_alpha"):
            if (value := getattr(self, name)) is not None and not value > 0:
                raise UserError(f"model.{name} is {value}. It must be above 0.")
        if self.head_size is None and self.width % self.heads:
            raise UserError(
                f"model.heads ({self.heads}) must divide model.width ({self.width}), or set model.head_size."
            )
        if self.heads % self.key_heads:
            raise UserError(f"model.kv_heads ({self.kv_heads}) must divide model.heads ({self.heads}).")
        if self.positions == "learned" and self.max_positions is None:
            raise UserError("Learned positions need a table size. Set model.max_positions.")
        if self.rope_fraction != 1 and not (0 < self.rope_fraction < 1 and self.rope_size and self.rope_size % 2 == 0):
            raise UserError(
                f"model.rope_fraction is {self.rope_fraction}. It must be at most 1, and give an even number of a "
                f"head's {self.head_dim} features, since RoPE turns pairs of them."
            )
        if self.positions == "rope" and self.rope_size % 2:
            raise UserError(f"RoPE turns pairs of features, so the head size must be even, not {self.head_dim}.")
        if not self.rope_low_turns < self.rope_high_turns:
            raise UserError("model.rope_low_turns must be under model.rope_high_turns.")
        if not 4 <= self.relative_buckets < 2 * self.relative_max_distance:
            raise UserError("model.relative_buckets must be at least 4, and under twice model.relative_max_distance.")
        if not 0 <= self.dropout < 1:
            raise UserError(f"model.dropout is {self.dropout}. It must be at least 0 and under 1.")

    def _check_norms(self) -> None:
        if self.zero_centered_norm and self.norm != "rms":
            raise UserError("model.zero_centered_norm is for RMSNorm. Unset it, or set model.norm=rms.")
        if self.norm_place == "post" and (self.parallel_residual or not self.first_norm):
            option = "parallel_residual" if self.parallel_residual else "first_norm=False"
            raise UserError(f"model.{option} needs norms before the layers. Set model.norm_place to pre or sandwich.")

    def _check_layers(self) -> None:
        for field in ("mixer", "feed_forward"):
            names = self._pattern(field)
            if len(names) > max(self.layers, self.encoder_layers or 0):
                raise UserError(
                    f"model.{field} names {len(names)} layers, and model.layers is {self.layers}. "
                    "Shorten the pattern, or add layers."
                )
        if self.experts and self.experts_per_token > self.experts:
            raise UserError(f"model.experts_per_token ({self.experts_per_token}) is above model.experts. Lower it.")

    def _pattern(self, field: str) -> list[str]:
        usual = {"mixer": "", "feed_forward": "experts" if self.experts else "dense"}
        return [name.strip().lower() for name in (getattr(self, field) or usual[field]).split(",")]

    def layer_kinds(self, layers: int) -> list[tuple[str, str]]:
        """Names the mixer and the feed-forward block of each layer in a stack."""
        both = zip(itertools.cycle(self._pattern("mixer")), itertools.cycle(self._pattern("feed_forward")))
        return list(itertools.islice(both, layers))

    @property
    def period(self) -> int:
        """The number of layers after which the pattern of mixers and blocks repeats."""
        return math.lcm(len(self._pattern("mixer")), len(self._pattern("feed_forward")))

    @property
    def added_ids(self) -> dict[str, range]:
        """The ids past the vocabulary's, by the name of the table that embeds them."""
        first = self.vocab_size or 0
        middle = first + 3 * bool(self.head and self.head.delimiters)
        return {"delimiters": range(first, middle), "prompt": range(middle, middle + self.prompt_tokens)}

    @property
    def gates_add_up(self) -> bool:
        return self.experts_per_token > 1 if self.normalise_gates is None else self.normalise_gates

    @property
    def position_bias(self) -> bool:
        return self.positions in ("relative", "alibi")

    @property
    def head_dim(self) -> int:
        return self.head_size or self.width // self.heads

    @property
    def rope_size(self) -> int:
        """How many of a head's features RoPE turns."""
        return int(self.head_dim * self.rope_fraction)

    def has_bias(self, layer: str) -> bool:
        """Says whether the dense layers of this name have a bias."""
        return self.biases or layer in self.biased_layers

    @property
    def for_encoder(self) -> "ModelConfig":
        """The config as an encoder-decoder's encoder reads it."""
        return dataclasses.replace(self, window=self.encoder_window) if self.encoder_window else self

    @property
    def attention_scale(self) -> float:
        """The factor on attention's logits. That of muP is the usual one at a head size of 64."""
        if self.attention_scale_size:
            return self.attention_scale_size**-0.5
        if self.base_width:
            return 8 / self.head_dim
        return self.head_dim**-0.5 if self.scale_attention or self.qk_norm else 1.0

    @property
    def width_ratio(self) -> float:
        """The width over muP's base width. It is 1 without muP."""
        return self.width / (self.base_width or self.width)

    @property
    def tuned_width(self) -> int:
        """The width that sets the scale of embeddings and logits, which muP holds at its base."""
        return self.base_width or self.width

    @property
    def key_heads(self) -> int:
        return self.kv_heads or self.heads

    def dropout_at(self, site: DropoutSite) -> float:
        return self.dropout if site in self.dropout_sites else 0.0

    @property
    def gated(self) -> bool:
        return self.activation in ("geglu", "swiglu", "geglu_exact")

    @property
    def compute_dtype(self) -> np.dtype:
        """The type of activations on the mesh in use."""
        from t5x_like.kernels import shards  # Here, so that reading a config does not load JAX.

        return self.dtype_on(shards.platform())

    def dtype_on(self, platform: str) -> np.dtype:
        automatic = "float32" if platform == "cpu" else "bfloat16"
        name = automatic if self.dtype == "auto" else self.dtype
        return np.dtype(ml_dtypes.bfloat16 if name == "bfloat16" else name)
