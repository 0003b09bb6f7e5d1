"""Exports language models with transformers' greedy tokens for them: `python export_decoders.py FOLDER WRITER NAME...`.

A name is a family, for a small model with seeded weights, or a repository of the Hub. Each gets FOLDER/WRITER/NAME.
"""

import json
import random
import runpy
import sys
import tempfile
from pathlib import Path

from generate_with_optimum import hide_what_optimum_cannot_import

NEW_TOKENS, WORDS, SHARED = 12, 160, 130
SIZES = {"vocab_size": WORDS, "hidden_size": 128, "intermediate_size": 192, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 256}
SIZES |= {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
LOCAL = {"head_dim": 64, "sliding_window": 24, "query_pre_attn_scalar": 48}
FAMILIES = {
    "llama": SIZES,
    "mistral": SIZES | {"sliding_window": 24},
    "qwen2": SIZES,
    "qwen3": SIZES | {"head_dim": 64},
    "gemma": SIZES | {"head_dim": 64, "num_key_value_heads": 1, "hidden_size": 64},  # the builder rounds its root
    "gemma2": SIZES | LOCAL | {"attn_logit_softcapping": 5.0},
    "gemma3_text": SIZES | LOCAL | {"num_hidden_layers": 6},
    "phi": SIZES | {"num_key_value_heads": 4, "layer_norm_eps": 1e-6},  # the builder takes no other
    "phi3": SIZES | {"num_key_value_heads": 4, "original_max_position_embeddings": 256},
    "gpt2": SIZES,
}
# The arguments of ONNX Runtime GenAI's builder, which writes other operators for each.
BUILDS = {
    "genai": "-p fp32 -e cpu --extra_options",
    "genai-fp16": "-p fp16 -e cuda --extra_options",
    "genai-paged": "-p fp16 -e cuda --extra_options use_paged_attention=true",
}
TEXT = (
    "The harbour town woke late that winter. Boats stayed tied to the quay, the baker opened at nine, and the children "
    "walked to school along the sea wall, counting the gulls that stood on each post. No year had been colder. "
)


def save_seeded(family, folder):
    import torch
    import transformers
    from tokenizers import Tokenizer, models

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **FAMILIES[family])
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, weight in model.named_parameters():
        # Large enough for positions and windows to matter, with no zero biases or unit norms, and exact in float16.
        is_table = "embed" in name or "wte" in name
        weight.data = (weight + torch.randn_like(weight) * (0.05 if is_table else 0.12)).half().float()
    model.save_pretrained(folder)
    words = Tokenizer(models.WordLevel({f"w{i}": i for i in range(WORDS)}, "w0"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="w2").save_pretrained(folder)


def expectation(writer, source, is_seeded):
    """The first prompt and the third share two pages of the cache."""
    import torch
    import transformers

    if is_seeded:
        text = random.Random(0).choices(range(3, WORDS), k=200)
    else:
        text = transformers.AutoTokenizer.from_pretrained(source)(TEXT * 5).input_ids
    # Optimum exports the default attention, which leaves out Gemma 2's cap on the scores.
    attention = "sdpa" if writer == "optimum" else "eager"
    model = transformers.AutoModelForCausalLM.from_pretrained(source, attn_implementation=attention).float()
    cases = []
    for prompt in text[: SHARED + 9], text[20:21], text[:SHARED] + text[3:7], text[30:90], text[41:50], text[7:66]:
        tokens, margins, step = [], [], {"input_ids": torch.tensor([prompt])}
        for _ in range(NEW_TOKENS):
            with torch.no_grad():
                result = model(**step)
            best = result.logits[0, -1].topk(2)
            tokens.append(best.indices[0].item())
            margins.append((best.values[0] - best.values[1]).item())
            step = {"input_ids": best.indices[None, :1], "past_key_values": result.past_key_values}
        cases.append({"prompt": prompt, "tokens": tokens, "margins": margins})
    return cases


def export(writer, source, is_seeded, folder, scratch):
    if writer == "optimum":
        from optimum.exporters.onnx import main_export

        main_export(source, folder, task="text-generation-with-past", do_validation=False)
    else:
        places = ["-i" if is_seeded else "-m", source, "-o", str(folder), "-c", f"{scratch}/cache"]
        sys.argv[1:] = [*places, *BUILDS[writer].split(), "hf_token=false"]
        runpy.run_module("onnxruntime_genai.models.builder", run_name="__main__")


if __name__ == "__main__":
    root, writer, *names = sys.argv[1:]
    if writer == "optimum":
        hide_what_optimum_cannot_import()
    for name in names:
        with tempfile.TemporaryDirectory() as scratch:
            is_seeded, folder = name in FAMILIES, Path(root, writer, name)
            source = f"{scratch}/model" if is_seeded else name
            if is_seeded:
                save_seeded(name, source)
            export(writer, source, is_seeded, folder, scratch)
            (folder / "expected.json").write_text(json.dumps(expectation(writer, source, is_seeded)))
