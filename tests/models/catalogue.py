"""Published models, each with real inputs of several sizes.

A prepared case is a folder with `model.onnx` and `request_N.npz`. To carry cases to a machine with no network:

    python tests/models/catalogue.py FOLDER minilm_fp16 silero_vad --seeded piper gpt2

and set PRECAST_TEST_MODELS=FOLDER there. A seeded case leaves out its large weights, and gets random ones of the
same mean and spread when it is loaded.
"""

import argparse
import functools
import importlib.util
import json
import os
import shutil
import tempfile
import warnings
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

MINILM = "Xenova/all-MiniLM-L6-v2"
VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
SENTENCES = [
    "Good morning.",
    "The quick brown fox jumps over the lazy dog.",
    "One engine runs every shape, so a request never waits for a compiler, however long its text turns out to be.",
]


def download(repository, name):
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(repository, name))


def package_file(package, pattern):
    """Finds a file without importing its package."""
    spec = importlib.util.find_spec(package)
    if spec is None:
        raise ModuleNotFoundError(name=package)
    return min(Path(spec.origin).parent.glob(pattern))


# ---- Inputs ----


def picture_of_text(lines, width, height):
    """Black text on white, as uint8 [height, width, 3]."""
    from PIL import Image, ImageDraw, ImageFont

    image = Image.new("RGB", (width, height), "white")
    for row, line in enumerate(lines):
        ImageDraw.Draw(image).text((12, 6 + 56 * row), line, "black", ImageFont.load_default(28))
    return np.asarray(image)


def as_batch(pictures):
    return np.stack(pictures).transpose(0, 3, 1, 2).astype(np.float32) / 127.5 - 1


def voice_file():
    download("rhasspy/piper-voices", VOICE + ".json")
    return download("rhasspy/piper-voices", VOICE)


@functools.cache
def voice():
    from piper import PiperVoice

    return PiperVoice.load(voice_file())


def speech(text, rate=16000):
    from piper import SynthesisConfig

    steady = SynthesisConfig(noise_scale=0, noise_w_scale=0)
    audio = np.concatenate([chunk.audio_float_array for chunk in voice().synthesize(text, steady)])
    times = np.arange(0, len(audio) - 1, voice().config.sample_rate / rate)
    return np.interp(times, np.arange(len(audio)), audio).astype(np.float32)


# ---- Files as they are published ----


def minilm(name, path):
    from tokenizers import Tokenizer

    shutil.copyfile(download(MINILM, f"onnx/{name}.onnx"), path)
    tokenizer = Tokenizer.from_file(str(download(MINILM, "tokenizer.json")))
    tokenizer.enable_padding()
    for texts in (SENTENCES[:1], SENTENCES, [" ".join(SENTENCES * 3), SENTENCES[1]]):
        encoded = tokenizer.encode_batch(texts)
        yield {
            "input_ids": np.array([row.ids for row in encoded]),
            "attention_mask": np.array([row.attention_mask for row in encoded]),
            "token_type_ids": np.array([row.type_ids for row in encoded]),
        }


def minilm_fp16(path):
    """The published file. Not every mirror of the hub has it, and ONNX Runtime's tool then converts the float32 one."""
    from huggingface_hub.errors import EntryNotFoundError

    try:
        return list(minilm("model_fp16", path))
    except EntryNotFoundError:
        requests = list(minilm("model", path))
        convert_to_float16(path)
        return requests


def convert_to_float16(path):
    from onnxruntime.transformers.float16 import convert_float_to_float16
    from onnxruntime.transformers.onnx_model import OnnxModel

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model = convert_float_to_float16(onnx.load(path), keep_io_types=True)
    sorter = OnnxModel(model)
    sorter.topological_sort()
    onnx.save(sorter.model, path)


def piper(path):
    shutil.copyfile(voice_file(), path)
    for text in SENTENCES[:2]:
        ids = voice().phonemes_to_ids(voice().phonemize(text)[0])
        yield {"input": np.array([ids]), "input_lengths": np.array([len(ids)]), "scales": np.float32([0, 1, 0])}


def ocr(kind, sizes, path):
    shutil.copyfile(package_file("rapidocr", f"models/*_{kind}_*.onnx"), path)
    for count, height, width in sizes:
        yield {"x": as_batch([picture_of_text(SENTENCES[i:], width, height) for i in range(count)])}


def silero_vad(path):
    import onnxruntime

    shutil.copyfile(package_file("silero_vad", "data/silero_vad.onnx"), path)
    session = onnxruntime.InferenceSession(path)
    for rate, length, streams in ((16000, 576, 1), (8000, 288, 3), (16000, 576, 4)):
        audio, state = speech(SENTENCES[2], rate), np.zeros((2, streams, 128), np.float32)
        for frame in range(3):
            starts = [rate * stream + frame * length for stream in range(streams)]
            request = {"input": np.stack([audio[at : at + length] for at in starts]), "state": state}
            request["sr"] = np.array(rate)
            yield request
            state = session.run(None, request)[1]


# ---- Exports ----


def export(forward, model, path, example, outputs, dynamic_axes):
    import torch

    class Wrapper(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = model

        def forward(self, *inputs):
            return forward(*inputs)

    inputs = tuple(torch.from_numpy(value) for value in example.values())
    with torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            Wrapper().eval(),
            inputs,
            path,
            input_names=list(example),
            output_names=outputs,
            dynamic_axes=dynamic_axes,
            opset_version=17,
            dynamo=False,
        )


def gpt2(path):
    import onnxruntime
    from transformers import AutoTokenizer, DynamicCache, GPT2LMHeadModel

    model = GPT2LMHeadModel.from_pretrained("openai-community/gpt2")
    names = [f"{layer}.{part}" for layer in range(model.config.n_layer) for part in ("key", "value")]

    def forward(ids, mask, *past):
        cache = DynamicCache()
        for layer in range(model.config.n_layer):
            cache.update(past[2 * layer], past[2 * layer + 1], layer)
        logits = model(ids, attention_mask=mask, past_key_values=cache).logits
        return logits, *(part for layer in cache.layers for part in (layer.keys, layer.values))

    def request(ids, past):
        mask = np.ones((len(ids), past[0].shape[2] + ids.shape[1]), np.int64)
        return {"input_ids": ids, "attention_mask": mask} | {f"past.{n}": p for n, p in zip(names, past, strict=True)}

    def zeros(batch, length):
        return [np.zeros((batch, 12, length, 64), np.float32) for _ in names]

    axes = {"input_ids": {0: "batch", 1: "length"}, "attention_mask": {0: "batch", 1: "total"}}
    axes |= {f"past.{name}": {0: "batch", 2: "past"} for name in names}
    outputs = ["logits"] + [f"present.{name}" for name in names]
    export(forward, model, path, request(np.ones((2, 3), np.int64), zeros(2, 4)), outputs, axes)

    tokens = AutoTokenizer.from_pretrained("openai-community/gpt2")(SENTENCES)["input_ids"]
    session = onnxruntime.InferenceSession(path)
    yield request(np.array([tokens[1], tokens[2][: len(tokens[1])]]), zeros(2, 0))
    step = request(np.array(tokens[:1]), zeros(1, 0))
    for _ in range(3):
        yield step
        logits, *past = session.run(None, step)
        step = request(logits[:, -1:].argmax(-1), past)


def whisper_tiny(path):
    from transformers import WhisperForConditionalGeneration, WhisperProcessor

    model = WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny")
    processor = WhisperProcessor.from_pretrained("openai/whisper-tiny")

    def request(texts):
        features = processor([speech(text) for text in texts], sampling_rate=16000, return_tensors="np")
        ids = processor.tokenizer(texts, padding=True, return_tensors="np")["input_ids"]
        return {"features": features["input_features"], "ids": ids}

    def forward(features, ids):
        return model(features, decoder_input_ids=ids).logits

    requests = [request(SENTENCES[:1]), request(SENTENCES[1:])]
    export(forward, model, path, requests[0], ["logits"], {"features": {0: "batch"}, "ids": {0: "batch", 1: "length"}})
    return requests


def detr(path):
    from transformers import DetrForObjectDetection

    model = DetrForObjectDetection.from_pretrained("facebook/detr-resnet-50")

    def forward(pixels):
        found = model(pixels)
        return found.logits, found.pred_boxes

    sizes = ((1, 224, 320), (2, 161, 197))
    requests = [{"pixels": as_batch([picture_of_text(SENTENCES[i:], w, h) for i in range(n)])} for n, h, w in sizes]
    export(forward, model, path, requests[0], ["logits", "boxes"], {"pixels": {0: "batch", 2: "height", 3: "width"}})
    return requests


# Each writes the model to a path and gives its requests.
MAKERS = {
    "minilm": functools.partial(minilm, "model"),
    "minilm_fp16": minilm_fp16,
    "minilm_quantized": functools.partial(minilm, "model_quantized"),
    "piper": piper,
    "ocr_det": functools.partial(ocr, "det", [(1, 192, 640), (2, 96, 224)]),
    "ocr_cls": functools.partial(ocr, "cls", [(1, 48, 192), (3, 48, 192)]),
    "ocr_rec": functools.partial(ocr, "rec", [(1, 48, 320), (3, 48, 647)]),
    "silero_vad": silero_vad,
    "gpt2": gpt2,
    "whisper_tiny": whisper_tiny,
    "detr": detr,
}


# ---- Cases on disk ----


def prepared(name):
    """The case's folder in the user's cache, made on first use."""
    root = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "precast-tests"
    if not (root / name).exists():
        root.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=root) as scratch:
            folder = Path(scratch) / name
            folder.mkdir()
            for number, request in enumerate(MAKERS[name](folder / "model.onnx")):
                np.savez_compressed(folder / f"request_{number}.npz", **request)
            folder.rename(root / name)
    return root / name


def strip_weights(path):
    model = onnx.load(path)
    for tensor in model.graph.initializer:
        values = numpy_helper.to_array(tensor)
        if values.dtype.kind == "f" and values.size > 4096:
            tensor.ClearField("raw_data")
            tensor.ClearField("float_data")
            tensor.doc_string = json.dumps([float(values.mean(dtype=np.float64)), float(values.std(dtype=np.float64))])
    path.with_name("seeded.onnx").write_bytes(model.SerializeToString())
    path.unlink()


def with_seeded_weights(path):
    model = onnx.load(path)
    random = np.random.default_rng(0)
    for tensor in model.graph.initializer:
        if tensor.doc_string.startswith("["):
            mean, spread = json.loads(tensor.doc_string)
            values = random.standard_normal(tuple(tensor.dims), np.float32) * spread + mean
            tensor.raw_data = values.astype(onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)).tobytes()
    return model.SerializeToString()


def load(folder):
    """The model, as a path or as bytes, and its requests."""
    seeded = folder / "seeded.onnx"
    model = with_seeded_weights(seeded) if seeded.exists() else str(folder / "model.onnx")
    return model, [dict(np.load(path)) for path in sorted(folder.glob("request_*.npz"))]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(MAKERS))
    parser.add_argument("--seeded", nargs="*", default=[], choices=MAKERS, metavar="NAME")
    arguments = parser.parse_args()
    for name in arguments.names + arguments.seeded:
        shutil.copytree(prepared(name), arguments.folder / name)
        if name in arguments.seeded:
            strip_weights(arguments.folder / name / "model.onnx")


if __name__ == "__main__":
    main()
