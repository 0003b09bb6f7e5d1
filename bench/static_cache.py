"""Generates with a transformers decoder and its static cache through `torch.compile`.

    python static_cache.py [--model NAME] [--layers N] [--rooms 512 8192] [--freezing] [--inductor]

Without a name the model has SmolLM2-135M's sizes and seeded weights. A token's time should not follow the cache's room.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import transformers

from precast import torch_backend

PROMPT, NEW_TOKENS = 16, 24


def load(name: str | None, layers: int) -> Any:
    if name:
        return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    torch.manual_seed(0)
    sizes = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3}
    config = transformers.LlamaConfig(vocab_size=49152, num_hidden_layers=layers, tie_word_embeddings=True, **sizes)
    return transformers.LlamaForCausalLM(config)


def generate(model: Any, forward: Callable[..., Any], room: int) -> tuple[list[int], list[float]]:
    """The greedy tokens, and the seconds of each call after the prompt's, which eager PyTorch runs."""
    eager, seconds = model.forward, []

    def timed(input_ids: torch.Tensor, **rest: Any) -> Any:
        if input_ids.shape[1] > 1:
            return eager(input_ids=input_ids, **rest)
        start = time.perf_counter()
        output = forward(input_ids=input_ids, **rest)
        output.logits[0, 0, 0].item()
        seconds.append(time.perf_counter() - start)
        return output

    model.forward = timed
    prompt = torch.arange(1000, 1000 + PROMPT, device=model.device)[None]
    tokens = model.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        past_key_values=transformers.StaticCache(model.config, max_cache_len=room),
        min_new_tokens=NEW_TOKENS,
        max_new_tokens=NEW_TOKENS,
        do_sample=False,
        disable_compile=True,
    )
    del model.forward
    return tokens[0].tolist(), seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model")
    parser.add_argument("--layers", type=int, default=30)
    parser.add_argument("--rooms", type=int, nargs="+", default=[512, 8192])
    parser.add_argument("--freezing", action="store_true")
    parser.add_argument("--inductor", action="store_true", help="also PyTorch's own back end, with CUDA graphs")
    arguments = parser.parse_args()
    model = load(arguments.model, arguments.layers).eval().to("cuda" if torch.cuda.is_available() else "cpu")
    ways = {"precast": {"backend": torch_backend.compile_graph, "options": {"freezing": arguments.freezing}}}
    ways |= {"inductor": {"mode": "reduce-overhead"}} if arguments.inductor else {}
    for room in arguments.rooms:
        expected, seconds = generate(model, model.forward, room)
        print(f"room {room}, eager: {1e3 * statistics.median(seconds):.2f} ms a token", flush=True)
        for name, settings in ways.items():
            known = set(torch_backend.live_sessions())
            tokens, seconds = generate(model, torch.compile(model.forward, dynamic=False, **settings), room)
            print(
                f"room {room}, {name}: {1e3 * statistics.median(seconds):.2f} ms a token;",
                f"first call {seconds[0]:.1f} s; {len(set(torch_backend.live_sessions()) - known)} engines;",
                "eager's tokens" if tokens == expected else "OTHER TOKENS",
                flush=True,
            )


if __name__ == "__main__":
    main()
