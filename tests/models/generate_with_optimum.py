"""Prints what flan-t5-small answers through Optimum, as JSON: `python generate_with_optimum.py FOLDER DEVICE`.

The first call exports the model to FOLDER.
"""

import json
import sys
from pathlib import Path

NAME = "google/flan-t5-small"
PROMPTS = [
    "Translate English to German: The house is wonderful.",
    "Answer the question: what is the capital of France?",
    "Summarize: The storm closed every road into the valley on Monday, and schools will stay shut until Friday.",
]


def hide_what_optimum_cannot_import():
    """It imports these where it finds them, and they need a later huggingface_hub than it can take."""
    sys.modules.update(dict.fromkeys(["accelerate", "diffusers", "kernels", "peft", "sentence_transformers", "timm"]))


if __name__ == "__main__":
    hide_what_optimum_cannot_import()
    from optimum.onnxruntime import ORTModelForSeq2SeqLM
    from transformers import AutoTokenizer

    folder = Path(sys.argv[1])
    if not folder.exists():
        ORTModelForSeq2SeqLM.from_pretrained(NAME, export=True).save_pretrained(folder)
    provider = {"cpu": "CPUExecutionProvider", "cuda": "CUDAExecutionProvider"}[sys.argv[2]]
    model = ORTModelForSeq2SeqLM.from_pretrained(folder, provider=provider)
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    tokens = model.generate(**tokenizer(PROMPTS, return_tensors="pt", padding=True).to(model.device), max_new_tokens=16)
    print(json.dumps(tokenizer.batch_decode(tokens, skip_special_tokens=True)))
