"""Both of PyTorch's exporters, in both types, reach the same fused steps."""

import dataclasses

import pytest
import workloads
from graphs import labels_of
from support import open_session


@pytest.mark.parametrize("half", [False, True], ids=["fp32", "fp16"])
@pytest.mark.parametrize("dynamo", [False, True], ids=["torchscript", "dynamo"])
def test_an_encoder_layer_is_at_most_seven_steps(tmp_path, monkeypatch, dynamo, half):
    monkeypatch.setitem(workloads.WORKLOADS, "bert", dataclasses.replace(workloads.WORKLOADS["bert"], dynamo=dynamo))
    model = workloads.Encoder(hidden_size=128, num_hidden_layers=2, num_attention_heads=2, intermediate_size=256).eval()
    workloads.export("bert", model.half() if half else model, tmp_path / "model.onnx")
    labels = labels_of(open_session(tmp_path / "model.onnx", "mirror", precision="fp16"))
    layers = labels[labels.index("matmul") :]
    assert (layers.count("attention"), layers.count("matmul")) == (2, 8)
    assert len(layers) <= 14
