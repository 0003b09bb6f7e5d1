"""Small float models, and what ONNX Runtime's quantisers make of them."""

import logging
import tempfile
from functools import cache
from pathlib import Path

import numpy as np
import onnx
from graphs import Graph, steps_of
from onnx import helper
from test_fusion import encoder, huge_constant


def declared(g, output, rank):
    """The model with a type for its output, which the quantisers need."""
    model, element = onnx.load_from_string(g.model(output)), helper.np_dtype_to_tensor_dtype(np.dtype(g.dtype))
    model.graph.output[0].CopyFrom(helper.make_tensor_value_info(output, element, [None] * rank))
    return model


@cache
def transformer():
    g, y, _ = encoder(huge_constant, layers=1)
    feeds = [g.feed(batch=2, length=length) | {"mask": np.ones((2, length), np.int64)} for length in (9, 12, 7, 10)]
    return declared(g, y, 3), feeds


@cache
def residual_net():
    g = Graph()
    x = g.Relu(g.conv(g.input("x", ["batch", 3, 20, 20]), 3, 32, 7, stride=2))
    x = g.MaxPool(x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    x = g.Relu(g.Add(g.conv(g.Relu(g.conv(x, 32, 32, 3)), 32, 32, 3), x))
    x = g.Relu(g.Add(g.conv(g.conv(x, 32, 64, 3, stride=2), 64, 64, 3), g.conv(x, 32, 64, 1, stride=2)))
    x = g.Concat(g.Relu(g.conv(x, 64, 32, 1)), g.Relu(g.conv(x, 64, 32, 3)), axis=1)
    x = g.Flatten(g.GlobalAveragePool(g.Relu(g.conv(x, 64, 256, 3))))
    y = g.Gemm(x, g.weights(16, 256, fan_in=256), g.weights(16, fan_in=16), transB=1)
    return declared(g, y, 2), [g.feed(batch=2) for _ in range(4)]


def by_onnx_runtime(model, feeds, form, **options):
    """`form` is "qdq", "operators", "dynamic" or "weights"."""
    from onnxruntime import quantization

    class Reader(quantization.CalibrationDataReader):
        samples = iter(feeds)

        def get_next(self):
            return next(self.samples, None)

    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as folder:
        source, result = Path(folder, "float.onnx"), Path(folder, "quantised.onnx")
        onnx.save(model, source)
        if form == "weights":
            from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

            quantiser = MatMulNBitsQuantizer(onnx.load(source), **options)
            quantiser.process()
            onnx.save(quantiser.model.model, result)
        elif form == "dynamic":
            quantization.quantize_dynamic(source, result, **options)
        else:
            kind = quantization.QuantFormat.QDQ if form == "qdq" else quantization.QuantFormat.QOperator
            quantization.quantize_static(source, result, Reader(), quant_format=kind, **options)
        logging.disable(logging.NOTSET)
        return onnx.load(result)


def weight_bytes(model):
    return sum(len(tensor.raw_data) or onnx.numpy_helper.to_array(tensor).nbytes for tensor in model.graph.initializer)


def products_of(session):
    return [step for step in steps_of(session) if step["kind"] in ("matmul", "conv")]


def operand_types(session):
    return [tuple(step["operands"]) for step in products_of(session)]
