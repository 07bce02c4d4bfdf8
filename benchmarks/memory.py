"""The estimate of `plan` beside the compiler's figure for a training step's memory, on the devices at hand.

python benchmarks/memory.py                       # Five models, each on one device.
JAX_NUM_CPU_DEVICES=8 python benchmarks/memory.py meshes
JAX_NUM_CPU_DEVICES=256 python benchmarks/memory.py paper
JAX_PLATFORMS=cpu python benchmarks/memory.py --kind h100 single meshes

Takes the names of groups or of single cases, and prints one JSON object for each case. No step is run.
"""

import argparse
import json
from typing import Any, NamedTuple

import jax

from t5x_like import load_config, plan


class Case(NamedTuple):
    config: str
    devices: int
    overrides: dict[str, Any]
    pairs: bool = False


def sized(layers: int, rows: int, remat: str, scan: bool) -> dict[str, Any]:
    """Few layers, since each adds to the time that compiling takes."""
    return {"model.layers": layers, "train.batch_size": rows, "model.remat": remat, "model.scan": scan}


SPANS = {"objective": "span_corruption"}
T5 = SPANS | {"architecture": "encoder_decoder"}
FINETUNE = {"model.dropout": 0.1, "train.batch_size": 1024}
LM = {"architecture": "causal_decoder", "objective": "lm"}
LONG = LM | {"data.length": 4096}
MIXERS = ("window", "strided", "linear", "performer", "mamba")
TOP_2 = {"model.width": 2048, "model.mlp_size": 7168, "model.experts": 8, "model.experts_per_token": 2}
SOME = {"model.experts": 32, "model.feed_forward": "dense,experts", "model.dropout": 0.1}
JAMBA = {"model.mixer": "mamba,full", "model.feed_forward": "experts,dense"}
GROUPS = {
    "single": {
        "t5": Case("base", 1, sized(2, 32, "none", False)),
        "t5_dots": Case("base", 1, sized(3, 32, "dots", True)),
        "llama_full": Case("llama", 1, sized(3, 4, "full", True) | {"model.kv_heads": 8}),
        "gpt2_microbatches": Case("gpt2", 1, sized(3, 32, "none", False) | {"train.microbatches": 4}),
        "bert_scan": Case("bert:large", 1, sized(4, 32, "none", True)),
    },
    "meshes": {
        "tensor": Case("llama", 8, sized(3, 16, "dots", True) | {"mesh": "data=2,fsdp=2,tensor=2"}),
        "fsdp": Case("wang2022", 8, sized(3, 32, "none", False) | SPANS),
        "data": Case("wang2022", 8, sized(6, 8, "full", True) | {"mesh": "data=8"}),
    },
    "experts": {
        "switch": Case("base", 1, sized(2, 32, "none", False) | LM | {"model.experts": 8}),
        "mixtral": Case("llama", 1, sized(3, 8, "full", True) | TOP_2),
        "expert_axis": Case("llama", 8, sized(2, 16, "none", True) | TOP_2 | {"mesh": "fsdp=2,expert=4"}),
        "every_other": Case("base", 4, sized(2, 64, "none", False) | SOME | {"mesh": "expert=4"}),
    },
    "mixers": {
        **{name: Case("base", 1, sized(2, 4, "none", False) | LONG | {"model.mixer": name}) for name in MIXERS},
        "hybrid_scan": Case("base", 1, sized(8, 4, "none", True) | LONG | {"model.mixer": "mamba,window"}),
        "hybrid_full": Case("base", 1, sized(8, 4, "full", True) | LONG | {"model.mixer": "mamba,linear"}),
    },
    "frozen": {
        "lora": Case("llama", 1, sized(3, 2, "none", False) | {"model.lora_rank": 16}),
        "lora_full": Case("llama", 1, sized(4, 2, "full", True) | {"model.lora_rank": 16}),
        "top_layer": Case("bert", 1, sized(4, 32, "none", False) | {"train.trainable": ("encoder/layer_3",)}),
    },
    "unfitted": {  # No count in the estimate was read from these.
        "few_rows": Case("t5_1_1:base", 2, sized(3, 8, "dots", True) | {"model.experts": 32, "mesh": "expert=2"}),
        "jamba": Case("llama", 1, sized(4, 2, "dots", True) | TOP_2 | JAMBA),
        "top_half": Case("llama", 1, sized(4, 2, "none", False) | {"train.trainable": ("decoder/layer_[23]",)}),
    },
    "paper": {  # The two decoders share a program, and so do lm and prefix_lm.
        "decoder_lm": Case("wang2022", 256, {}),
        "decoder_spans": Case("wang2022", 256, SPANS),
        "encoder_decoder_prefix": Case("wang2022", 256, T5 | {"objective": "prefix_lm", "train.batch_size": 1024}),
        "encoder_decoder_spans": Case("wang2022", 256, T5),
        "decoder_finetuning": Case("wang2022", 256, FINETUNE, pairs=True),
        "encoder_decoder_finetuning": Case("wang2022", 256, T5 | FINETUNE, pairs=True),
    },
    "nodes": {"encoder_decoder_on_nodes": Case("wang2022", 256, T5 | {"mesh": "data=32,fsdp=8"})},
}
CASES = {name: case for group in GROUPS.values() for name, case in group.items()}


def compare(name: str, kind: str | None) -> dict[str, Any]:
    case = CASES[name]
    found = plan(load_config(case.config, case.overrides), case.devices, kind=kind, pairs=case.pairs, compile=True)
    estimate, compiled = found.bytes_per_device, found.compiled_bytes_per_device
    result = {"case": name, "device": found.kind, "estimate": estimate, "compiled": compiled}
    return result | {"ratio": round(estimate / compiled, 3), "parts": found.memory._asdict()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default="single", choices=[*GROUPS, *CASES])
    parser.add_argument("--kind", help="a GPU to compile for, such as h100. It need not be here")
    args = parser.parse_args()
    if jax.default_backend() == "cpu":  # There it only makes the machine code slower, and that is never run.
        jax.config.update("jax_disable_most_optimizations", True)
    for name in [args.names] if isinstance(args.names, str) else args.names:
        for case in GROUPS.get(name, [name]):
            print(json.dumps(compare(case, args.kind)), flush=True)


if __name__ == "__main__":
    main()
