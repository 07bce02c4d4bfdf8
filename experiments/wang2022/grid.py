"""Every stage of Wang et al. 2022, at a size that suits the device: `wang2022`, or `wang2022:SIZE`."""

import dataclasses
import functools
import runpy
from pathlib import Path
from typing import Any

import jax

from t5x_like import Adapt, Branch, Downstream, Finetune, Grid, transfer_stage
from t5x_like.errors import unknown
from t5x_like.evaluation.limits import Limit
from t5x_like.storage.paths import cache_folder

Changes = dict[str, Any]
CLAIMS = runpy.run_path(str(Path(__file__).with_name("findings.py")))
CELLS = [
    ("causal_decoder", "lm"),
    ("noncausal_decoder", "prefix_lm"),
    ("encoder_decoder", "prefix_lm"),
    ("causal_decoder", "span_corruption"),
    ("noncausal_decoder", "span_corruption"),
    ("encoder_decoder", "span_corruption"),
]
CD_FLM, ND_MLM, ED_MLM = "causal_decoder-lm", "noncausal_decoder-span_corruption", "encoder_decoder-span_corruption"
PREFIX_LM = {"objective": "prefix_lm"}
FURTHER = 39_936 / 131_072  # 51B tokens after 168B.
LM_ADAPTATION = 0.025  # The last 4B of 42B tokens, out of 168B.


@dataclasses.dataclass(frozen=True)
class Size:
    pretraining: Changes
    finetuning: Changes
    finetuning_share: float = 0.25  # The paper's 8% of a small budget would be a few dozen steps.
    finetuning_limit: Limit = None
    evaluation_limit: Limit = None
    learning_rates: tuple[float, ...] = ()  # Every cell tries each of them.
    allow_held_out: bool = False  # The paper finetunes on three sets that its EAI-Eval scores.
    findings: str = "FINDINGS"  # Their name in findings.py.
    budgets: tuple[float, ...] = ()  # A size with these has the stages of all 14 findings, and those at equal FLOPs.
    finetuning_sets: tuple[str, ...] | None = None
    finetuning_rates: tuple[float, ...] = ()
    extend_rates: int = 0
    suites: tuple[str, ...] = ("t0", "eai")
    uses: tuple[str, ...] = ()


# Smaller sizes keep the paper's recipe, and shrink the model, the rows and the budget. As in the paper, finetuning has
# half the rows at twice the length, and about a third of the learning rate that pretraining ends on.
_SHRUNK = {"model.vocab_size": None, "model.remat": "none", "model.scan": False, "checkpoint.milestones": ()}
SIZES = {
    "demo": Size(
        _SHRUNK
        | {"model.layers": 2, "model.width": 64, "model.heads": 2, "model.mlp_size": 128, "data.length": 64}
        | {"train.steps": 200, "train.batch_size": 16, "train.learning_rate": 0.05, "train.warmup_steps": 70}
        | {"train.log_every": 10, "heldout.every": 50, "heldout.examples": 128, "heldout.batches": 2}
        | {"heldout.prefix_bytes": 96, "heldout.continuation_bytes": 24},
        {"data.input_length": 104, "data.target_length": 24, "train.batch_size": 8, "train.learning_rate": 0.01},
        finetuning_limit=100,
        evaluation_limit=8,
    ),
    "cpu": Size(
        _SHRUNK
        | {"model.layers": 2, "model.width": 64, "model.heads": 2, "model.mlp_size": 160, "data.length": 128}
        | {"train.steps": 400, "train.batch_size": 8, "train.warmup_steps": 100, "train.log_every": 10}
        | {"heldout.every": 50, "heldout.examples": 192, "heldout.batches": 4, "heldout.prefix_bytes": 256},
        {"data.input_length": 224, "data.target_length": 32, "train.batch_size": 4, "train.learning_rate": 0.01},
        finetuning_limit=500,
        evaluation_limit=32,
        learning_rates=(0.04, 0.08, 0.16),
    ),
    "overnight": Size(
        _SHRUNK
        | {"model.layers": 2, "model.width": 128, "model.heads": 4, "model.mlp_size": 320, "data.length": 128}
        | {"train.steps": 2000, "train.batch_size": 16, "train.warmup_steps": 150, "train.log_every": 25}
        | {"heldout.every": 125, "heldout.examples": 512, "heldout.batches": 8, "heldout.prefix_bytes": 256},
        # With T0's long answers in the mixture and a constant rate, the pilot's models learned nothing that transfers.
        {"data.input_length": 224, "data.target_length": 32, "train.batch_size": 8, "heldout.batches": 48}
        | {"train.schedule": "linear", "train.final_rate": 0.0},
        finetuning_sets=("rotten_tomatoes", "ag_news", "trec", "babi"),
        finetuning_limit={"babi:qa1": 10_000, "babi:qa4": 4000, "babi:*": 1000, "*": 150},
        finetuning_rates=(0.015, 0.03, 0.06),
        suites=("t0", "eai", "babi"),
        evaluation_limit={"babi": 1000, "*": 32},
        learning_rates=(0.03, 0.06, 0.12),
        extend_rates=1,
        findings="OVERNIGHT_FINDINGS",
        budgets=(0.125, 0.25, 0.5),
        uses=("continuation", "infilling", "transfer"),
    ),
    "gpu": Size(
        _SHRUNK
        | {"model.layers": 4, "model.width": 256, "model.heads": 4, "model.mlp_size": 640}
        | {"model.dropout_sites": ("embeddings", "hidden", "residual", "output")}  # Fused attention has no dropout.
        | {"train.steps": 600, "train.batch_size": 32, "train.warmup_steps": 100, "train.log_every": 25}
        | {"heldout.every": 75, "heldout.examples": 1024, "heldout.batches": 2, "heldout.prefix_bytes": 512},
        {"train.batch_size": 16, "train.learning_rate": 0.005},
        finetuning_limit=500,
        evaluation_limit=128,
        learning_rates=(0.025, 0.05, 0.1),
        findings="ALL_FINDINGS",
        budgets=(0.25, 0.5),
        uses=("continuation", "infilling"),
    ),
    "paper": Size(
        {},
        {"train.batch_size": 1024},
        Finetune.share,
        allow_held_out=True,
        findings="FULL_SIZE_FINDINGS",
        budgets=(0.25, 0.5),
    ),
}


def finetuning(size: Size, name: str, description: str, changes: Changes | None = None, **fields: Any) -> Finetune:
    """Where finetuning is tuned, each cell picks its rate in the stage `mtf`, and keeps it in the others."""
    overrides = {"heldout.every": 0, "heldout.examples": 16, **size.finetuning, **(changes or {})}
    data = {"sets": size.finetuning_sets, "limit": size.finetuning_limit, "allow_held_out": size.allow_held_out}
    if size.finetuning_rates:
        fields |= {"learning_rates": size.finetuning_rates} if name == "mtf" else {"rate_from": "mtf"}
    return Finetune(name, description=description, overrides=overrides, share=size.finetuning_share, **data, **fields)


def stages(size: Size) -> list[Adapt | Finetune]:
    """Those of every size."""
    finetune = functools.partial(finetuning, size)
    return [
        finetune("mtf", "Multitask finetuning."),
        Adapt(
            "adapt",
            description="Adaptation from span corruption to language modeling, and the other way.",
            cells={
                CD_FLM: {"architecture": "noncausal_decoder", "objective": "span_corruption"},
                ND_MLM: {"architecture": "causal_decoder", "objective": "lm"},
                ED_MLM: PREFIX_LM,
            },
            share={CD_FLM: FURTHER, "*": 1.0},  # A whole budget can show any speed-up above 1.
            evaluate=False,
        ),
        finetune("adapt_mtf", "Multitask finetuning of the adapted language model.", after="adapt", cells=[CD_FLM]),
        Adapt(
            "extend",
            description="The control for adaptation: as many more tokens of language modeling.",
            cells=[CD_FLM],
            share=FURTHER,
            evaluate=False,
        ),
        finetune("extend_mtf", "Multitask finetuning of the control.", after="extend"),
        finetune(
            "extend_nd_mtf",
            "Multitask finetuning of the control, under the non-causal mask.",
            {"architecture": "noncausal_decoder"},
            after="extend",
        ),
        finetune("mtf_no_dropout", "Multitask finetuning without dropout.", {"model.dropout": 0.0}),
    ]


def further_stages(size: Size) -> list[Adapt | Branch | Finetune]:
    """Those of findings 7, 11 and 13, and finetuning at equal FLOPs."""
    finetune, denoisers = functools.partial(finetuning, size), ["*-span_corruption"]
    return [
        finetune("mtf_50", "Multitask finetuning, halfway through pretraining.", after="budget_50"),
        finetune("mtf_25", "Multitask finetuning, at a quarter of pretraining.", after="budget_25", cells=denoisers),
        Branch(
            "before_lm",
            description="Pretraining, finished short of a quarter of the budget.",
            cells=denoisers,
            share=0.25 - LM_ADAPTATION,
            evaluate=False,
        ),
        Adapt(
            "lm_adapt",
            description="Adaptation to language modeling, for the rest of that quarter.",
            after="before_lm",
            cells={"causal_*": {"objective": "lm"}, "noncausal_*": PREFIX_LM, "encoder_*": PREFIX_LM},
            share=LM_ADAPTATION,
            evaluate=False,
        ),
        finetune("lm_adapt_mtf", "Multitask finetuning after that adaptation.", after="lm_adapt"),
        Adapt(
            "decoder_alone",
            description="The encoder-decoder's decoder, trained on as a causal language model.",
            cells={ED_MLM: {"architecture": "causal_decoder", "objective": "lm"}},
            evaluate=False,
        ),
        finetune("mtf_equal_flops", "Multitask finetuning, after pretraining with equal FLOPs.", after="equal_flops"),
    ]


def transfer_stages(size: Size) -> list[Downstream]:
    """The use `transfer`, at each budget."""
    if "transfer" not in size.uses:
        return []
    folder, percents = cache_folder("transfer"), [f"{100 * share:g}".replace(".", "_") for share in size.budgets]
    return [
        transfer_stage(folder),
        *(
            transfer_stage(folder, name=f"transfer_{x}", title="transfer", after=f"budget_{x}", rate_from="transfer")
            for x in percents
        ),
    ]


def get_grid(size: str = "") -> Grid:
    size = size or ("cpu" if jax.default_backend() == "cpu" else "gpu")
    if size not in SIZES:
        raise unknown("size of wang2022", size, SIZES)
    chosen = SIZES[size]
    return Grid(
        name="wang2022",
        description=f"The six cells of Wang et al. 2022 at size '{size}'.",
        config="wang2022",
        overrides=chosen.pretraining,
        axes={("architecture", "objective"): CELLS},
        seeds=range(3 if size == "demo" else 5),
        learning_rates=chosen.learning_rates,
        extend_rates=chosen.extend_rates,
        budgets=chosen.budgets,
        also_match="flops" if chosen.budgets else None,
        stages=[*stages(chosen), *(further_stages(chosen) if chosen.budgets else ()), *transfer_stages(chosen)],
        suites=chosen.suites,
        limit=chosen.evaluation_limit,
        uses=chosen.uses,
        findings=CLAIMS[chosen.findings],
    )
