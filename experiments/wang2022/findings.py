"""The findings of Wang et al. 2022 (arXiv 2204.05832 v1), as data. docs/statistics.md describes the fields.

Accuracy can sit at chance in small models, so two likelihoods are the primary measures: the bits per byte of the right
answer, and the probability that the right choice gets among the choices. They and the margins of "level" are ours, and
were fixed before any published run was scored. Scores are the paper's, in percent, from its Tables 3 and 6 to 8;
speed-ups are from its Section 5.
"""

from typing import Any

from t5x_like.evaluation import suites

CD_FLM, CD_MLM = "causal_decoder-lm", "causal_decoder-span_corruption"
ND_PLM, ND_MLM = "noncausal_decoder-prefix_lm", "noncausal_decoder-span_corruption"
ED_PLM, ED_MLM = "encoder_decoder-prefix_lm", "encoder_decoder-span_corruption"
SUITES = ("eai", "t0")
EAI_SETS, T0_SETS, LAMBADA = suites.SUITES["eai"], suites.SUITES["t0"], "lambada_openai"
BITS, LIKELIHOOD = "bits per byte", "likelihood of the right choice"
LEVEL = {BITS: 0.02, LIKELIHOOD: 1.0}  # Bits, and points.

SCORES = {
    f"pretrain/{CD_FLM}": {"eai": 44.2, "t0": 42.4},
    f"pretrain/{ND_PLM}": {"eai": 43.5, "t0": 41.8},
    f"pretrain/{ED_PLM}": {"eai": 39.9, "t0": 41.7},
    f"mtf/{CD_FLM}": {"eai": 50.4, "t0": 51.4},
    f"mtf/{ND_PLM}": {"eai": 48.9, "t0": 54.0},
    f"mtf/{ED_PLM}": {"eai": 44.2, "t0": 45.8},
    f"mtf/{CD_MLM}": {"eai": 47.1, "t0": 50.3},
    f"mtf/{ND_MLM}": {"eai": 51.0, "t0": 55.2},
    f"mtf/{ED_MLM}": {"eai": 51.3, "t0": 60.6},
    f"extend_mtf/{CD_FLM}": {"eai": 51.3, "t0": 52.1},
    f"extend_nd_mtf/{CD_FLM}": {"t0": 52.0},
    f"adapt_mtf/{CD_FLM}": {"eai": 52.3, "t0": 54.9},
    f"budget_50/{CD_FLM}": {"eai": 42.4},
    f"budget_50/{ND_PLM}": {"eai": 42.2},
    f"budget_50/{ED_PLM}": {"eai": 39.6},
    f"budget_50/{CD_MLM}": {"eai": 37.8},
    f"budget_50/{ND_MLM}": {"eai": 37.7},
    f"budget_50/{ED_MLM}": {"eai": 34.6},
    f"mtf_50/{CD_FLM}": {"eai": 49.0, "t0": 49.9},
    f"mtf_50/{ND_PLM}": {"eai": 46.3, "t0": 50.0},
    f"mtf_50/{ED_PLM}": {"eai": 43.2, "t0": 46.5},
    f"mtf_50/{CD_MLM}": {"eai": 45.8, "t0": 48.2},
    f"mtf_50/{ND_MLM}": {"eai": 49.0, "t0": 52.6},
    f"mtf_50/{ED_MLM}": {"eai": 49.0, "t0": 56.5},
    f"mtf_25/{CD_MLM}": {"eai": 43.3, "t0": 45.8},
    f"mtf_25/{ND_MLM}": {"eai": 45.9, "t0": 48.9},
    f"mtf_25/{ED_MLM}": {"eai": 45.4, "t0": 53.7},
    f"lm_adapt_mtf/{CD_MLM}": {"eai": 43.9, "t0": 46.7},
    f"lm_adapt_mtf/{ND_MLM}": {"eai": 45.0, "t0": 48.0},
    f"lm_adapt_mtf/{ED_MLM}": {"eai": 45.7, "t0": 52.6},
    "chance": {"t0": 41.7},
}
# Before finetuning, the paper scores span corruption only at half of its budget.
HALF_WAY = {name.partition("/")[2]: scores["eai"] for name, scores in SCORES.items() if name.startswith("budget_50/")}
LM_AND_MLM = [(CD_FLM, CD_MLM), (ND_PLM, ND_MLM), (ED_PLM, ED_MLM)]


def better(first: str, second: str, suite: str, text: str = "", **fields: Any) -> dict[str, Any]:
    """On the suite's accuracy and on both primary measures. Bits per byte are of `text`, or of the suite's answers."""
    paper = [SCORES.get(model, {}).get(suite) for model in (first, second)]
    primary = [{"name": BITS, "metric": f"{text or suite}/bits_per_byte"}] * (second != "chance")  # It has no chance.
    measures = {"metric": f"{suite}/acc", "primary": [*primary, {"name": LIKELIHOOD, "metric": f"{suite}/probability"}]}
    return {"first": first, "second": second, **measures, "paper": [] if None in paper else paper} | fields


def level(first: str, second: str, suite: str) -> dict[str, Any]:
    comparison = better(first, second, suite, within=1.0)
    return comparison | {"primary": [each | {"within": LEVEL[each["name"]]} for each in comparison["primary"]]}


def zero_shot(first: str, second: str, **fields: Any) -> dict[str, Any]:
    """Held-out text needs no task data, and its plain prompt is the paper's zero-shot setting."""
    return better(f"pretrain/{first}", f"pretrain/{second}", "eai", text="heldout", **fields)


def sooner(adapted: str, from_scratch: str, speedup: float) -> dict[str, Any]:
    """A speed-up is read from held-out losses, which are bits on one text. No choices are involved."""
    measures = {"metric": "speedup/final", "primary": [{"name": BITS, "metric": "speedup/reached"}]}
    return {"first": f"adapt/{adapted}", "second": f"pretrain/{from_scratch}", **measures, "paper": [speedup]}


FINDINGS: tuple[dict[str, Any], ...] = (
    {
        "name": "1",
        "claim": "After pretraining alone, the causal decoder is the best of the three language models, and the "
        "encoder-decoder the worst.",
        "comparisons": [zero_shot(CD_FLM, ND_PLM), zero_shot(ND_PLM, ED_PLM)],
    },
    {
        "name": "2",
        "claim": "Before finetuning, all three language models are within one point of chance on T0-Eval.",
        "comparisons": [level(f"pretrain/{cell}", "chance", "t0") for cell in (CD_FLM, ND_PLM, ED_PLM)],
    },
    {
        "name": "3",
        "claim": "Before finetuning, language modeling beats span corruption in each architecture.",
        "note": "The paper compares them half-way through pretraining; ours are compared at its end.",
        "comparisons": [zero_shot(lm, mlm, paper=[HALF_WAY[lm], HALF_WAY[mlm]]) for lm, mlm in LM_AND_MLM],
    },
    {
        "name": "4a",
        "claim": "After multitask finetuning, the encoder-decoder with span corruption is best on T0-Eval, and on "
        "EAI-Eval beats all but the non-causal decoder with span corruption.",
        "comparisons": [
            *(better(f"mtf/{ED_MLM}", f"mtf/{cell}", "t0") for cell in (ND_MLM, ND_PLM, CD_FLM, CD_MLM, ED_PLM)),
            *(better(f"mtf/{ED_MLM}", f"mtf/{cell}", "eai") for cell in (CD_FLM, ND_PLM, CD_MLM, ED_PLM)),
        ],
    },
    {
        "name": "4b",
        "claim": "After finetuning, the non-causal decoder with span corruption beats the remaining four on T0-Eval.",
        "comparisons": [better(f"mtf/{ND_MLM}", f"mtf/{cell}", "t0") for cell in (ND_PLM, CD_FLM, CD_MLM, ED_PLM)],
    },
    {
        "name": "4c",
        "claim": "After finetuning, the encoder-decoder and the non-causal decoder with span corruption are level on "
        "EAI-Eval.",
        "comparisons": [level(f"mtf/{ED_MLM}", f"mtf/{ND_MLM}", "eai")],
    },
    {
        "name": "5a",
        "claim": "After finetuning, span corruption beats language modeling where the input is bidirectional, and "
        "loses to it in the causal decoder.",
        "comparisons": [
            better(f"mtf/{first}", f"mtf/{second}", suite)
            for first, second in [(ND_MLM, ND_PLM), (ED_MLM, ED_PLM), (CD_FLM, CD_MLM)]
            for suite in SUITES
        ],
    },
    {
        "name": "5b",
        "claim": "After finetuning, the encoder-decoder with prefix LM is last on T0-Eval, and the causal decoder with "
        "span corruption next to last.",
        "comparisons": [
            better(f"mtf/{CD_MLM}", f"mtf/{ED_PLM}", "t0"),
            *(better(f"mtf/{cell}", f"mtf/{CD_MLM}", "t0") for cell in (CD_FLM, ND_PLM, ND_MLM, ED_MLM)),
        ],
    },
    {
        "name": "6",
        "claim": "Multitask finetuning raises both scores of each language model.",
        "note": "Bits per byte also falls when a model learns only what an answer looks like.",
        "comparisons": [
            better(f"mtf/{cell}", f"pretrain/{cell}", suite) for cell in (CD_FLM, ND_PLM, ED_PLM) for suite in SUITES
        ],
    },
    {
        "name": "7",
        "claim": "The ranking after finetuning is already there half-way through pretraining.",
        "not_covered": "The grid finetunes only the last checkpoint of pretraining.",
    },
    {
        "name": "8",
        "claim": "A model adapted from the other objective reaches a given loss sooner than one trained from scratch.",
        "comparisons": [sooner(ND_MLM, CD_FLM, 1.6), sooner(CD_FLM, ND_MLM, 3.3), sooner(CD_FLM, CD_MLM, 9.1)],
    },
    {
        "name": "9",
        "claim": "Adapting the causal language model to non-causal span corruption before finetuning beats training it "
        "on. On T0-Eval it draws level with the non-causal decoder and stays behind the encoder-decoder.",
        "comparisons": [
            *(better(f"adapt_mtf/{CD_FLM}", f"extend_mtf/{CD_FLM}", suite) for suite in SUITES),
            level(f"adapt_mtf/{CD_FLM}", f"mtf/{ND_MLM}", "t0"),
            better(f"mtf/{ED_MLM}", f"adapt_mtf/{CD_FLM}", "t0"),
        ],
    },
    {
        "name": "10",
        "claim": "Switching to the non-causal mask only for finetuning changes little on T0-Eval.",
        "comparisons": [level(f"extend_nd_mtf/{CD_FLM}", f"extend_mtf/{CD_FLM}", "t0")],
    },
    {
        "name": "11",
        "claim": "Adapting to language modeling before finetuning gives no steady gain.",
        "not_covered": "The paper takes the adaptation out of the pretraining budget. The grid adds it on top.",
    },
    {
        "name": "12",
        "claim": "Finetuning with dropout beats finetuning without it.",
        "note": "The paper's tables give no scores without dropout.",
        "comparisons": [better(f"mtf/{cell}", f"mtf_no_dropout/{cell}", "t0") for pair in LM_AND_MLM for cell in pair],
    },
    {
        "name": "13",
        "claim": "An encoder-decoder's decoder, turned into a causal decoder, learns worse than one from scratch.",
        "not_covered": "No stage takes the decoder out of an encoder-decoder.",
    },
    {
        "name": "14",
        "claim": "EAI-Eval's prompt beats the average T0 prompt on shared tasks, and LAMBADA explains much of the "
        "causal decoder's strength on the others.",
        "not_covered": "A comparison is between two models on a whole suite, not between prompts or sets.",
    },
)


def prompts(model: str, over: str, within: float | None = None) -> dict[str, Any]:
    """EAI-Eval's prompt against T0-Eval's, on the sets that they share. Bits per byte would be of other answers."""
    likelihood = {"name": LIKELIHOOD, "metric": "eai/probability", "within": within}
    measures = {"metric": "eai/acc", "within": within, "primary": [likelihood]}
    return {"first": model, "second": model, "scope": {"against": "t0", "prompts": over}, **measures}


def on_lambada(rival: str) -> dict[str, Any]:
    """The causal decoder's lead on LAMBADA, less its lead on the other sets that only EAI-Eval has."""
    others = [name for name in EAI_SETS if name not in (*T0_SETS, LAMBADA)]
    scope = {"sets": [LAMBADA], "minus": others}
    return better(f"pretrain/{CD_FLM}", f"pretrain/{rival}", "eai", scope=scope, paper=[])


# These need the stages that `demo` and `cpu` lack.
_FURTHER: dict[str, list[dict[str, Any]]] = {
    "7": [
        {
            "name": "7a",
            "claim": "Finetuned halfway through pretraining, the encoder-decoder with span corruption already leads on "
            "T0-Eval.",
            "comparisons": [
                better(f"mtf_50/{ED_MLM}", f"mtf_50/{cell}", "t0") for cell in (ND_MLM, ND_PLM, CD_FLM, CD_MLM, ED_PLM)
            ],
        },
        {
            "name": "7b",
            "claim": "Finetuned halfway through pretraining, it is level on EAI-Eval with the non-causal decoder with "
            "span corruption, and with the causal language model.",
            "comparisons": [level(f"mtf_50/{ED_MLM}", f"mtf_50/{cell}", "eai") for cell in (ND_MLM, CD_FLM)],
        },
    ],
    "11": [
        {
            "name": "11",
            "claim": "Adapting a span-corruption model to language modeling before finetuning gives no steady gain: "
            "it does not help in all three architectures.",
            "denies": True,
            "comparisons": [better(f"lm_adapt_mtf/{mlm}", f"mtf_25/{mlm}", "t0") for _, mlm in LM_AND_MLM],
        }
    ],
    "13": [
        {
            "name": "13",
            "claim": "An encoder-decoder's decoder, turned into a causal decoder, learns worse than one from scratch.",
            "note": "Both have as many tokens of language modeling. The paper gives curves and no figure.",
            "comparisons": [
                {
                    "first": f"pretrain/{CD_FLM}",
                    "second": f"decoder_alone/{ED_MLM}",
                    "metric": "heldout/bits_per_byte",
                    "primary": [{"name": BITS, "metric": "heldout/bits_per_byte"}],
                }
            ],
        }
    ],
    "14": [
        {
            "name": "14a",
            "claim": "On the sets that both suites have, EAI-Eval's prompt beats the average T0 prompt, and is level "
            "with the best.",
            "note": "It is tested on the paper's two winners.",
            "comparisons": [
                comparison
                for model in (f"pretrain/{CD_FLM}", f"mtf/{ED_MLM}")
                for comparison in (prompts(model, "mean"), prompts(model, "best", within=1.0))
            ],
        },
        {
            "name": "14b",
            "claim": "After pretraining, the causal decoder leads the other language models by more on LAMBADA than on "
            "the other sets that only EAI-Eval has.",
            "comparisons": [on_lambada(ND_PLM), on_lambada(ED_PLM)],
        },
    ],
}
ALL_FINDINGS = tuple(each for finding in FINDINGS for each in _FURTHER.get(finding["name"], [finding]))

# At the paper's own size, its metric is the one to judge on.
FULL_SIZE_FINDINGS = tuple(
    finding | {"comparisons": [each | {"primary": []} for each in finding["comparisons"]]} for finding in ALL_FINDINGS
)

# `overnight` is judged first on the measures that its pilot found farthest from their baselines: see README.md.
CHOSEN = "measures above baseline"
CHOSEN_LEVEL = 2.5  # The paper's one point is a 19th of its best model's lead over chance, and so is this in the pilot.


def chosen(comparison: dict[str, Any]) -> dict[str, Any]:
    """Held-out bAbI tasks stand in for T0-Eval, and a choice of continuations for EAI-Eval before finetuning."""
    metric = comparison["metric"]
    if metric.startswith("speedup/"):
        return {"name": CHOSEN, "metric": "speedup/reached"}
    if metric.startswith("t0/") or "mtf" in comparison["first"]:
        return {"name": CHOSEN, "metric": "babi/acc", "within": comparison.get("within") and CHOSEN_LEVEL}
    return {"name": CHOSEN, "metric": "heldout/accuracy"}


def with_chosen(finding: dict[str, Any]) -> dict[str, Any]:
    if finding["name"] in ("4c", "7b", "14a", "14b"):  # These are about how the two suites differ, so none stands in.
        return finding
    return finding | {"comparisons": [x | {"primary": [chosen(x), *x["primary"]]} for x in finding["comparisons"]]}


OVERNIGHT_FINDINGS = tuple(map(with_chosen, ALL_FINDINGS))
