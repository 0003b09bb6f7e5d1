"""The generator gives transformers' greedy tokens, from what ONNX Runtime GenAI's builder and Optimum write."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from export_decoders import FAMILIES, NEW_TOKENS

import precast

BUILD = Path(precast.__file__).resolve().parents[2]
KEPT = BUILD / "decoders"
SMOL, GPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"
# The builder has no GPT-2, leaves out Mistral's window, and fails on transformers 5's configuration of Gemma 3.
BUILDABLE = [family for family in FAMILIES if family not in ("gpt2", "mistral", "gemma3_text")]
IN_FLOAT32 = {"optimum": [*FAMILIES, SMOL, GPT2], "genai": [*BUILDABLE, SMOL]}
IN_FLOAT16 = {"genai-fp16": BUILDABLE, "genai-paged": ["llama", "qwen3", "gemma2"], "optimum": ["llama", "gpt2"]}
FLOAT16_MARGIN = 0.1


def pairs(table):
    return [(writer, name) for writer, names in table.items() for name in names]


def exported(writer, name):
    """The folder, which is kept for later runs, and transformers' answers."""
    folder = KEPT / writer / name
    if not (folder / "expected.json").exists():
        command = [sys.executable, Path(__file__).with_name("export_decoders.py"), KEPT, writer, name]
        path = {"PYTHONPATH": str(BUILD / "optimum")} if writer == "optimum" else {}
        subprocess.run(command, env=os.environ | path, check=True, timeout=900)
    return folder, json.loads((folder / "expected.json").read_text())


def generate(generator, cases, **settings):
    greedy = {"max_new_tokens": NEW_TOKENS, "temperature": 0, "repetition_penalty": 1, "end_tokens": []}
    return generator.generate([case["prompt"] for case in cases], **greedy, **settings)


def check(generator, cases):
    """The margins see a fault that leaves the most likely token as it is."""
    replies = generate(generator, cases, logprobs=2)
    for case, reply in zip(cases, replies, strict=True):
        assert reply.tokens == case["tokens"]
        margins = [score.best[0][1] - score.best[1][1] for score in reply.logprobs]
        assert margins == pytest.approx(case["margins"], abs=1e-3)
    return replies


@pytest.mark.parametrize(("writer", "name"), pairs(IN_FLOAT32))
def test_greedy_tokens_in_float32(place, writer, name):
    folder, cases = exported(writer, name)
    options = {"device": place, "precision": "fp32", "context_length": 256, "max_step_tokens": 96}
    with precast.Generator(folder, cache_tokens=2048, **options) as generator:
        check(generator, cases[:1])
        assert [reply.reused_tokens for reply in check(generator, cases[1:])] == [0, 128, 0, 0, 0]
    with precast.Generator(folder, cache_tokens=192, **options) as generator:
        check(generator, cases[::-1])
        assert generator.stats()["preemptions"] > 0


@pytest.mark.parametrize(("writer", "name"), pairs(IN_FLOAT16))
def test_float16_parts_from_transformers_only_at_a_near_tie(place, writer, name):
    folder, cases = exported(writer, name)
    with precast.Generator(folder, device=place, precision="fp16", cache_tokens=2048) as generator:
        for case, reply in zip(cases, generate(generator, cases), strict=True):
            steps = zip(reply.tokens, case["tokens"], case["margins"], strict=True)
            assert next((margin for token, wanted, margin in steps if token != wanted), 0) < FLOAT16_MARGIN


def test_a_chat_with_smollm2_is_transformers_own():
    from transformers import AutoModelForCausalLM, AutoTokenizer

    messages = [{"role": "user", "content": "What is the capital of France? Answer in one sentence, café 😀."}]
    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt", return_dict=True)
    tokens = AutoModelForCausalLM.from_pretrained(SMOL).float().generate(**prompt, max_new_tokens=24, do_sample=False)
    expected = tokenizer.decode(tokens[0, prompt.input_ids.shape[1] :], skip_special_tokens=True)
    with precast.Generator(exported("genai", SMOL)[0], device="cpu") as generator:
        assert "".join(generator.stream(messages, max_new_tokens=24, temperature=0)) == expected
    assert "Paris" in expected
