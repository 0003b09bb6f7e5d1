"""Pretrained models through `precast quantize`, on real inputs that were not among the samples."""

import functools
import re
import subprocess
import sys

import catalogue
import numpy as np
import pytest
from support import open_session

import precast

DECODER = "HuggingFaceTB/SmolLM2-135M-Instruct"


@functools.cache
def sentences():
    """The prose of Python's own reference manual."""
    from pydoc_data.topics import topics

    found = re.findall(r"[A-Z][a-z]+ [A-Za-z ,'-]{40,300}\.", " ".join(" ".join(topics.values()).split()))
    return list(dict.fromkeys(found))


def cached(name, make):
    """A file or folder beside the catalogue's, made on first use."""
    path = catalogue.prepared("minilm").parent / name
    if not path.exists():
        make(scratch := path.with_name(f"{name}.part"))
        scratch.rename(path)
    return path


# ---- Embeddings ----


def encoded(texts):
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(catalogue.download(catalogue.MINILM, "tokenizer.json")))
    tokenizer.enable_padding()
    rows = tokenizer.encode_batch(texts)
    return {
        "input_ids": np.array([row.ids for row in rows]),
        "attention_mask": np.array([row.attention_mask for row in rows]),
        "token_type_ids": np.array([row.type_ids for row in rows]),
    }


def embeddings(model, feed):
    pooled = (open_session(model).run(None, feed)[0] * feed["attention_mask"][..., None]).sum(axis=1)
    return pooled / np.linalg.norm(pooled, axis=1, keepdims=True)


@pytest.mark.parametrize("to", ["int8", "fp8"])
def test_minilm_keeps_its_embeddings(tmp_path, to):
    original = catalogue.prepared("minilm") / "model.onnx"
    samples = [encoded(sentences()[first : first + 16]) for first in (0, 16)]
    assert precast.quantize(original, tmp_path / "out.onnx", to=to, samples=samples)["wide"] == []
    feed = encoded(catalogue.SENTENCES + sentences()[-40:])
    cosines = (embeddings(tmp_path / "out.onnx", feed) * embeddings(original, feed)).sum(axis=1)
    print(f"least cosine {cosines.min():.4f}, mean {cosines.mean():.4f}")
    assert cosines.min() >= 0.99


# ---- Images ----


def export_resnet18(path):
    import timm
    import torch

    model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    axes = {"image": {0: "batch"}}
    torch.onnx.export(
        model, (torch.zeros(1, 3, 224, 224),), path, input_names=["image"], dynamic_axes=axes, dynamo=False
    )


def crops(count, seed):
    """Squares of half to all of a photograph's shorter side, normalised as for ImageNet."""
    from PIL import Image

    names = ["astronaut.png", "chelsea.png", "coffee.png", "rocket.jpg", "motorcycle_left.png", "camera.png"]
    paths = [catalogue.package_file("skimage", f"data/{name}") for name in names]
    paths += [catalogue.package_file("sklearn", f"datasets/images/{name}.jpg") for name in ("china", "flower")]
    photographs, random, found = [Image.open(path).convert("RGB") for path in paths], np.random.default_rng(seed), []
    for number in range(count):
        photograph = photographs[number % len(photographs)]
        side = int(min(photograph.size) * random.uniform(0.5, 1))
        x, y = (random.integers(size - side + 1) for size in photograph.size)
        found.append(np.asarray(photograph.resize((224, 224), box=(x, y, x + side, y + side))))
    pixels = (np.stack(found) / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    return np.ascontiguousarray(pixels.transpose(0, 3, 1, 2), np.float32)


def test_resnet18_keeps_its_top_class(tmp_path):
    original = cached("resnet18.onnx", export_resnet18)
    assert precast.quantize(original, tmp_path / "out.onnx", to="int8", samples=np.split(crops(32, 1), 4))["wide"] == []
    batches = np.split(crops(240, 2), 15)
    exact, ours = (
        np.concatenate([session.run(None, {"image": batch})[0] for batch in batches])
        for session in map(open_session, (original, tmp_path / "out.onnx"))
    )
    agreement = np.mean(exact.argmax(axis=1) == ours.argmax(axis=1))
    print(f"the top class agrees on {agreement:.1%}")
    assert agreement >= 0.97


# ---- A language model ----


def build_decoder(precision, folder):
    from huggingface_hub.constants import HF_HUB_CACHE

    line = ["-m", "onnxruntime_genai.models.builder", "-m", DECODER, "-p", precision, "-e", "cpu", "-o", folder]
    extra = ["-c", HF_HUB_CACHE, "--extra_options", "hf_token=false"]
    subprocess.run([sys.executable, *map(str, line + extra)], check=True, capture_output=True)


def perplexity(model, ids):
    session, losses = open_session(model), []
    for row in ids:
        feed = {"input_ids": row[None], "attention_mask": np.ones_like(row)[None]}
        for port in session.get_inputs():
            if port.name.startswith("past"):
                feed[port.name] = np.zeros((1, port.shape[1], 0, 64), np.float32)
        logits = session.run(["logits"], feed)[0][0, :-1]
        logits -= logits.max(axis=1, keepdims=True)
        losses.append(np.log(np.exp(logits).sum(axis=1)) - logits[np.arange(len(logits)), row[1:]])
    return float(np.exp(np.mean(losses)))


def test_smollm2_in_int4_is_as_good_as_the_genai_builders(tmp_path):
    from tokenizers import Tokenizer

    wide, theirs = (cached(f"smollm2-{kind}", functools.partial(build_decoder, kind)) for kind in ("fp32", "int4"))
    assert precast.quantize(wide / "model.onnx", tmp_path / "out.onnx", to="int4")["wide"] == []
    ids = Tokenizer.from_file(str(wide / "tokenizer.json")).encode(" ".join(sentences())).ids
    ids = np.array(ids[: 4 * 256]).reshape(4, 256)
    ours, peer = perplexity(tmp_path / "out.onnx", ids), perplexity(theirs / "model.onnx", ids)
    print(f"perplexity {ours:.2f}, against {peer:.2f}")
    assert ours <= peer
