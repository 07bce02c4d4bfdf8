"""Tokens a second of a training step, beside transformers on the same device.

python benchmarks/train_step.py --json

Both sides get the same shapes, tokens and precision, no dropout, and AdamW (PyTorch's fused one). transformers runs
eagerly on a CPU, and under torch.compile and bfloat16 autocast on a GPU. "reference" is our step with dense attention
and whole logits. Each side has its own process, so that it has the device's memory to itself, and they take turns.
"""

import argparse
import json
import statistics
import subprocess
import sys
from typing import Any, NamedTuple

import numpy as np
from timing import median_seconds

from t5x_like.batch import Batch
from t5x_like.data.layouts import lay_out, row_shape
from t5x_like.objectives import Random, get_objective
from t5x_like.runtime.config import Config, load_config
from t5x_like.vocabulary import Vocabulary


class Case(NamedTuple):
    platform: str
    config: str
    fields: dict[str, Any]
    sides: tuple[str, ...]


COMMON = {"train.optimizer.name": "adamw", "train.z_loss": 0.0, "model.remat": "none", "model.scan": False}
COMMON |= {"train.optimizer.clip_norm": None, "train.optimizer.weight_decay": 0.0}
LLAMA = {"model.layers": 12, "model.width": 768, "model.heads": 12, "model.kv_heads": 4, "model.mlp_size": 2048}
LARGE = {"model.layers": 20, "model.width": 2048, "model.heads": 16, "model.head_size": 128, "model.mlp_size": 5120}
CASES = {
    "t5_small": Case("cpu", "t5_1_1:small", {"train.batch_size": 4}, ("ours", "transformers", "reference")),
    "t5_base": Case("gpu", "t5_1_1:base", {"train.batch_size": 64}, ("ours", "transformers", "reference")),
    "llama_124m": Case("gpu", "llama", LLAMA | {"train.batch_size": 32, "data.length": 1024}, ("ours", "transformers")),
    "noncausal_1b": Case(
        "gpu", "t5_1_1", LARGE | {"train.batch_size": 32, "architecture": "noncausal_decoder"}, ("ours",)
    ),
}
RATE = 1e-4


def batch_of(config: Config) -> Batch:
    size, objective, rows = config.model.vocab_size, get_objective(config.objective), config.train.batch_size
    lengths = objective.lengths(config.data.length)
    tokens = np.random.default_rng(0).integers(2, size - 100, (rows, lengths.raw), np.int32)
    vocabulary = Vocabulary(size, start=0, eos=1, sentinels=tuple(range(size - 100, size)))
    examples = objective(tokens, Random(0, np.arange(rows)), vocabulary)
    return lay_out(config.architecture, examples, np.arange(rows), row_shape(config.architecture, lengths)[0], start=0)


def ours(config: Config, batch: Batch, seconds: float) -> dict[str, Any]:
    import jax

    from t5x_like.batch import RowShape
    from t5x_like.models.cost import count_parameters, training_flops
    from t5x_like.models.transformer import Transformer
    from t5x_like.runtime.mesh import make_mesh, shard_batch, use_mesh
    from t5x_like.training.kernel_choice import with_kernels
    from t5x_like.training.speed import measured_flops
    from t5x_like.training.step import Learner

    shape = RowShape(
        batch.source.tokens.shape[1] if batch.source else 0, *(x.shape[1] for x in (batch[0][0], batch[1]))
    )
    mesh = make_mesh("data=1")
    model = with_kernels(Transformer(config.model, config.architecture), shape)
    learner = Learner(model, mesh, config.train.optimizer, chunk_loss=config.train.chunk_loss)
    peak = measured_flops(config.model.compute_dtype)
    with use_mesh(mesh):
        state, placed = learner.init(0), shard_batch(batch, mesh)
        memory = Learner.step.lower(learner, state, placed, RATE, 0, 1).compile().memory_analysis()

        def step() -> jax.Array:
            nonlocal state
            state, metrics = learner.step(state, placed, RATE, 0, 1)
            return metrics["loss"]

        spent = median_seconds(step, float, seconds)
    return {
        "seconds": spent,
        "parameters": count_parameters(model)[0],
        "attention": model.config.attention,
        "bytes": memory.argument_size_in_bytes + memory.temp_size_in_bytes,
        "share_of_matmul_rate": len(batch.labels) * training_flops(model, shape) / spent / peak,
    }


def theirs(config: Config, batch: Batch, seconds: float, on_gpu: bool) -> dict[str, Any]:
    import torch
    import transformers

    c, device = config.model, "cuda" if on_gpu else "cpu"
    labels = torch.tensor(batch.labels, device=device).long()
    if batch.source:
        sizes = {"d_model": c.width, "d_kv": c.head_dim, "d_ff": c.mlp_size, "num_layers": c.layers}
        rest = {"feed_forward_proj": "gated-gelu", "dropout_rate": 0.0, "tie_word_embeddings": False}
        settings = transformers.T5Config(vocab_size=c.vocab_size, num_heads=c.heads, **sizes, **rest)
        settings.decoder_start_token_id = 0
        model, inputs = transformers.T5ForConditionalGeneration(settings), torch.tensor(batch.source.tokens)
        model.lm_head.weight = torch.nn.Parameter(torch.randn(c.vocab_size, c.width) / c.width**0.5)  # Never tied.
    else:
        sizes = {"hidden_size": c.width, "intermediate_size": c.mlp_size, "num_hidden_layers": c.layers}
        heads = {"num_attention_heads": c.heads, "num_key_value_heads": c.key_heads}
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=c.vocab_size, **sizes, **heads))
        inputs = labels
        # Under torch.compile it would build a dense mask, and so lose its flash kernel. None means causal.
        transformers.models.llama.modeling_llama.create_causal_mask = lambda **_: None
    model, inputs = model.to(device).train(), inputs.to(device).long()
    optimiser = torch.optim.AdamW(model.parameters(), RATE, weight_decay=0.0, fused=True)
    forward = torch.compile(model) if on_gpu else model

    def step() -> torch.Tensor:
        with torch.autocast(device, torch.bfloat16, enabled=on_gpu):
            loss = forward(input_ids=inputs, labels=labels, use_cache=False).loss
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        return loss.detach()

    spent = median_seconds(step, float, seconds)
    return {"seconds": spent, "parameters": sum(parameter.numel() for parameter in model.parameters())}


def measure(name: str, side: str, seconds: float) -> dict[str, Any]:
    case = CASES[name]
    plain = {"model.attention": "reference", "train.chunk_loss": False} if side == "reference" else {}
    config = load_config(case.config, COMMON | case.fields | plain)
    batch = batch_of(config)
    on_gpu = case.platform == "gpu"
    found = theirs(config, batch, seconds, on_gpu) if side == "transformers" else ours(config, batch, seconds)
    return found | {"tokens_per_second": config.train.batch_size * config.data.length / found["seconds"]}


def in_own_process(*words: str) -> str:
    return subprocess.run([sys.executable, *words], stdout=subprocess.PIPE, text=True, check=True).stdout.strip()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, help="default: those for the device found")
    parser.add_argument("--seconds", type=float, default=10.0, help="of timing, for each side and round")
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--side", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.side:
        print(json.dumps(measure(*args.cases, args.side, args.seconds)))
        return

    platform, results = in_own_process("-c", "import jax; print(jax.default_backend())"), {}
    if not (names := args.cases or [name for name, case in CASES.items() if case.platform == platform]):
        sys.exit(f"No case is meant for a {platform}. Name some with --cases.")
    for name in names:
        command = __file__, f"--seconds={args.seconds}", "--cases", name, "--side"
        sides = CASES[name].sides
        rounds = [{side: json.loads(in_own_process(*command, side)) for side in sides} for _ in range(args.rounds)]
        assert len({found["parameters"] for found in rounds[0].values()}) == 1, f"The models differ: {rounds[0]}"
        rates = {side: statistics.median(found[side]["tokens_per_second"] for found in rounds) for side in sides}
        results[name] = rates | {"details": rounds}
        for side, rate in rates.items():
            line = f"{name} {side}: {rate:,.0f} tokens/s; ours is {rates['ours'] / rate:.2f}x"
            if side != "transformers":
                more = "; {attention} attention, {bytes:,} bytes, {share_of_matmul_rate:.0%} of the matmul rate"
                line += more.format(**rounds[0][side])
            print(line, file=sys.stderr)
    if args.json:
        print(json.dumps(results))


if __name__ == "__main__":
    main()
