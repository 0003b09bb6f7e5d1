"""Uses a program that was written for ONNX Runtime: `python clients.py NAME RESULT.npz`."""

import sys

import catalogue
import numpy as np
import onnxruntime


def piper():
    return {"audio": catalogue.speech(catalogue.SENTENCES[1])}


def rapidocr():
    from rapidocr import RapidOCR

    found = RapidOCR()(catalogue.picture_of_text(catalogue.SENTENCES[:2], 672, 128))
    return {"text": np.array(found.txts), "boxes": found.boxes, "scores": np.array(found.scores)}


def fastembed():
    from fastembed import TextEmbedding
    from fastembed.common.model_description import ModelSource, PoolingType

    for name in ("config.json", "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"):
        folder = catalogue.download(catalogue.MINILM, name).parent
    catalogue.download(catalogue.MINILM, "onnx/model.onnx")
    TextEmbedding.add_custom_model(catalogue.MINILM, PoolingType.MEAN, True, ModelSource(hf=catalogue.MINILM), 384)
    model = TextEmbedding(catalogue.MINILM, specific_model_path=str(folder))
    return {"embeddings": np.array(list(model.embed(catalogue.SENTENCES)))}


if __name__ == "__main__":
    result = {"piper": piper, "rapidocr": rapidocr, "fastembed": fastembed}[sys.argv[1]]()
    np.savez(sys.argv[2], engine=onnxruntime.InferenceSession.__module__, **result)
