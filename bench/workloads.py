"""The models that speed is measured on: real architectures with seeded random weights.

    python workloads.py OUT_DIR [NAME ...]     writes NAME.onnx and NAME.npz (one sample input)

Needs torch, torchvision, transformers and onnx; downloads nothing.
"""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn


@dataclass
class Workload:
    build: Callable[[], nn.Module]
    inputs: Callable[..., dict[str, Tensor]]  # sizes -> feed, in forward()'s order
    outputs: list[str]
    axes: dict[str, dict[int, str]]
    sample: tuple[int, ...]
    dynamo: bool = False  # which of PyTorch's exporters writes it


def resnet(name: str = "resnet50") -> nn.Module:
    import torchvision

    model: nn.Module = torchvision.models.get_model(name)
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = 1.0
            nn.init.uniform_(layer.bias, -0.1, 0.1)
        if isinstance(layer, torchvision.models.resnet.Bottleneck):
            nn.init.uniform_(layer.bn3.weight, 0.1, 0.3)
    with torch.no_grad():  # real batch-norm statistics keep activations in fp16's range
        model.train()(torch.randn(4, 3, 224, 224))
    return model


class Encoder(nn.Module):
    def __init__(self, **config: int) -> None:
        from transformers import BertConfig, BertModel

        super().__init__()
        self.bert = BertModel(BertConfig(**config), add_pooling_layer=False)

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        mask = attention_mask[:, None, None, :].bool()
        return self.bert(input_ids=input_ids, attention_mask=mask).last_hidden_state


class Vit(nn.Module):
    def __init__(self) -> None:
        from transformers import ViTConfig, ViTForImageClassification

        super().__init__()
        self.vit = ViTForImageClassification(ViTConfig(num_labels=1000))

    def forward(self, image: Tensor) -> Tensor:
        # The library's own forward() adds an all-true mask when traced, which would slow the peers.
        x = self.vit.vit.embeddings(image)
        for layer in self.vit.vit.layers:
            x = layer(x, None)
        return self.vit.classifier(self.vit.vit.layernorm(x)[:, 0])


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    low, high = x.chunk(2, -1)
    return x * cos + torch.cat([-high, low], -1) * sin


class RmsNorm(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.rand(width) + 0.5)

    def forward(self, x: Tensor) -> Tensor:
        wide = x.float()
        return (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-5)).to(x.dtype) * self.weight


class DecoderLayer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = RmsNorm(576), RmsNorm(576)
        self.q, self.k, self.v, self.o = (nn.Linear(576, n, bias=False) for n in (576, 192, 192, 576))
        self.gate, self.up = nn.Linear(576, 1536, bias=False), nn.Linear(576, 1536, bias=False)
        self.down = nn.Linear(1536, 576, bias=False)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, past_key: Tensor, past_value: Tensor) -> tuple[Tensor, ...]:
        h = self.attention_norm(x)
        q, k, v = (p(h).reshape(h.shape[0], 1, -1, 64).transpose(1, 2) for p in (self.q, self.k, self.v))
        key, value = torch.cat([past_key, rotate(k, cos, sin)], 2), torch.cat([past_value, v], 2)
        grouped = (t[:, :, None].expand(-1, -1, 3, -1, -1).flatten(1, 2) for t in (key, value))
        x = x + self.o(F.scaled_dot_product_attention(rotate(q, cos, sin), *grouped).transpose(1, 2).flatten(2))
        h = self.mlp_norm(x)
        return x + self.down(F.silu(self.gate(h)) * self.up(h)), key, value


class Decoder(nn.Module):
    """One token step of a 135M-parameter Llama-style model; the key/value cache grows each step."""

    LAYERS = 30

    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(49152, 576)
        nn.init.normal_(self.embed.weight, std=0.05)
        self.layers = nn.ModuleList(DecoderLayer() for _ in range(self.LAYERS))
        self.norm = RmsNorm(576)

    def forward(self, input_ids: Tensor, position_ids: Tensor, *past: Tensor) -> tuple[Tensor, ...]:
        x = self.embed(input_ids)
        rates = 1e4 ** -(torch.arange(32, device=x.device).float() / 32)
        angles = (position_ids[:, None, :, None].float() * rates).repeat(1, 1, 1, 2)
        cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
        present = []
        for i, layer in enumerate(self.layers):
            x, key, value = layer(x, cos, sin, past[2 * i], past[2 * i + 1])
            present += [key, value]
        return F.linear(self.norm(x), self.embed.weight), *present


class MatchBlock(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.q, self.k, self.v, self.o = (nn.Linear(256, 256) for _ in range(4))
        self.mlp = nn.Sequential(nn.Linear(512, 512), nn.LayerNorm(512), nn.GELU(), nn.Linear(512, 256))

    def forward(self, x: Tensor, source: Tensor, rotary: tuple[Tensor, Tensor] | None = None) -> Tensor:
        q, k, v = (t.reshape(1, -1, 4, 64).transpose(1, 2) for t in (self.q(x), self.k(source), self.v(source)))
        if rotary is not None:
            q, k = rotate(q, *rotary), rotate(k, *rotary)
        message = self.o(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))
        return x + self.mlp(torch.cat([x, message], -1))


class Matcher(nn.Module):
    """Keypoint detection and matching, shaped like SuperPoint + LightGlue.

    The images' size is fixed, yet the numbers of keypoints and of matches depend on their content.
    """

    def __init__(self) -> None:
        super().__init__()
        stages: list[nn.Module] = []
        for i, (a, b) in enumerate([(1, 64), (64, 64), (64, 128), (128, 128)]):
            stages += [nn.Conv2d(a, b, 3, padding=1), nn.ReLU(), nn.Conv2d(b, b, 3, padding=1), nn.ReLU()]
            stages += [nn.MaxPool2d(2)] * (i < 3)
        self.trunk = nn.Sequential(*stages)
        self.score = nn.Sequential(nn.Conv2d(128, 256, 3, padding=1), nn.ReLU(), nn.Conv2d(256, 65, 1))
        self.describe = nn.Sequential(nn.Conv2d(128, 256, 3, padding=1), nn.ReLU(), nn.Conv2d(256, 256, 1))
        for conv in self.modules():
            if isinstance(conv, nn.Conv2d):
                nn.init.kaiming_normal_(conv.weight)
                nn.init.zeros_(conv.bias)
        self.position = nn.Linear(2, 32, bias=False)
        self.blocks = nn.ModuleList(MatchBlock() for _ in range(18))
        self.project = nn.Linear(256, 256)

    def detect(self, image: Tensor) -> tuple[Tensor, Tensor, tuple[Tensor, Tensor]]:
        features = self.trunk(image)
        scores = F.pixel_shuffle(self.score(features).softmax(1)[:, :64], 8)
        peaks = (scores == F.max_pool2d(scores, 9, 1, 4)) & (scores > 0.03)
        points = torch.nonzero(peaks[0, 0]).flip(1)
        grid = (points.to(image.dtype) / 256 - 1)[None]
        sampled = F.grid_sample(self.describe(features), grid[None], align_corners=False)
        angles = self.position(grid).repeat(1, 1, 2)[:, None]
        return points, F.normalize(sampled[:, :, 0].transpose(1, 2), dim=-1), (angles.cos(), angles.sin())

    def forward(self, image0: Tensor, image1: Tensor) -> tuple[Tensor, ...]:
        (points0, a, rotary0), (points1, b, rotary1) = self.detect(image0), self.detect(image1)
        for own, cross in zip(self.blocks[::2], self.blocks[1::2], strict=True):
            a, b = own(a, a, rotary0), own(b, b, rotary1)
            a, b = cross(a, b), cross(b, a)
        similarity = (self.project(a) @ self.project(b).transpose(1, 2))[0]
        assignment = similarity.log_softmax(0) + similarity.log_softmax(1)
        best, back = assignment.argmax(1), assignment.argmax(0)
        mutual = torch.nonzero(back[best] == torch.arange(best.shape[0], device=best.device))[:, 0]
        return points0, points1, torch.stack([mutual, best[mutual]], 1), assignment


class Detector(nn.Module):
    """Mask R-CNN: its heads run on a batch of boxes whose size, zero included, depends on the image."""

    def __init__(self) -> None:
        from torchvision.models.detection import maskrcnn_resnet50_fpn

        super().__init__()
        self.model = maskrcnn_resnet50_fpn(weights_backbone=None, min_size=512, max_size=512, box_score_thresh=0.013)
        self.model.backbone.body.load_state_dict(resnet().state_dict(), strict=False)

    def forward(self, image: Tensor) -> tuple[Tensor, ...]:
        found = self.model([image])[0]
        return found["boxes"], found["labels"], found["scores"], found["masks"]


def efficientnet() -> nn.Module:
    import torchvision

    model = torchvision.models.efficientnet_b0(stochastic_depth_prob=0)
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = 1.0
            nn.init.uniform_(layer.weight, 0.2, 0.4)
            nn.init.uniform_(layer.bias, -0.1, 0.1)
    with torch.no_grad():
        model.train()(torch.randn(4, 3, 224, 224))
    return model


class PrefillLayer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = RmsNorm(1536), RmsNorm(1536)
        self.q, self.k, self.v, self.o = (nn.Linear(1536, n) for n in (1536, 256, 256, 1536))
        self.gate, self.up = nn.Linear(1536, 4480, bias=False), nn.Linear(1536, 4480, bias=False)
        self.down = nn.Linear(4480, 1536, bias=False)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        h = self.attention_norm(x)
        q, k, v = (p(h).unflatten(2, (-1, 128)).transpose(1, 2) for p in (self.q, self.k, self.v))
        mixed = F.scaled_dot_product_attention(
            rotate(q, cos, sin), rotate(k, cos, sin), v, is_causal=True, enable_gqa=True
        )
        x = x + self.o(mixed.transpose(1, 2).flatten(2))
        h = self.mlp_norm(x)
        return x + self.down(F.silu(self.gate(h)) * self.up(h))


class Prefill(nn.Module):
    """Four layers of a causal language model on a whole prompt: heads of 128, six to each key."""

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.ModuleList(PrefillLayer() for _ in range(4))

    def forward(self, x: Tensor) -> Tensor:
        rates = 1e4 ** -(torch.arange(64, device=x.device).float() / 64)
        angles = (torch.arange(x.shape[1], device=x.device).float()[:, None] * rates).repeat(1, 2)
        cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
        for layer in self.layers:
            x = layer(x, cos, sin)
        return x


def images(batch: int) -> dict[str, Tensor]:
    return {"image": torch.randn(batch, 3, 224, 224)}


def tokens(batch: int, length: int) -> dict[str, Tensor]:
    """Row 0 is full; each other row is padded by up to a quarter."""
    used = length - torch.randint(0, length // 4 + 1, (batch, 1)) * (torch.arange(batch)[:, None] > 0)
    return {
        "input_ids": torch.randint(1, 30000, (batch, length)),
        "attention_mask": (torch.arange(length) < used).long(),
    }


def cache_names(prefix: str) -> list[str]:
    return [f"{prefix}.{i}.{part}" for i in range(Decoder.LAYERS) for part in ("key", "value")]


def step(batch: int, past: int) -> dict[str, Tensor]:
    feed = {"input_ids": torch.randint(1, 49000, (batch, 1)), "position_ids": torch.full((batch, 1), past)}
    return feed | {name: torch.randn(batch, 3, past, 64) for name in cache_names("past_key_values")}


def image_pair(side0: int, side1: int) -> dict[str, Tensor]:
    """Each 512x512 image is black but for a textured square; a larger square gives more keypoints."""
    return {f"image{i}": F.pad(torch.rand(1, 1, s, s), (0, 512 - s, 0, 512 - s)) for i, s in enumerate((side0, side1))}


BATCH, TEXT = {0: "batch"}, {0: "batch", 1: "length"}
TEXT_AXES = {"input_ids": TEXT, "attention_mask": TEXT}
WORKLOADS = {
    "resnet50": Workload(resnet, images, ["logits"], {"image": BATCH}, (2,)),
    "resnet18": Workload(lambda: resnet("resnet18"), images, ["logits"], {"image": BATCH}, (2,)),
    "vit": Workload(Vit, images, ["logits"], {"image": BATCH}, (2,)),
    "bert": Workload(Encoder, tokens, ["hidden"], TEXT_AXES, (2, 24)),
    "minilm": Workload(
        lambda: Encoder(hidden_size=384, num_hidden_layers=6, intermediate_size=1536),
        tokens,
        ["hidden"],
        TEXT_AXES,
        (2, 24),
    ),
    "decoder": Workload(
        Decoder,
        step,
        ["logits", *cache_names("present")],
        {"input_ids": BATCH, "position_ids": BATCH}
        | {n: {0: "batch", 2: "past"} for n in cache_names("past_key_values")},
        (2, 9),
    ),
    "efficientnet": Workload(efficientnet, images, ["logits"], {"image": BATCH}, (2,)),
    "wide": Workload(
        lambda: Encoder(hidden_size=1280, num_hidden_layers=4, num_attention_heads=16, intermediate_size=5120),
        tokens,
        ["hidden"],
        TEXT_AXES,
        (2, 24),
        dynamo=True,
    ),
    "prefill": Workload(
        Prefill,
        lambda batch, length: {"x": torch.randn(batch, length, 1536)},
        ["hidden"],
        {"x": TEXT},
        (2, 24),
        dynamo=True,
    ),
    "matcher": Workload(
        Matcher,
        image_pair,
        ["points0", "points1", "matches", "assignment"],
        {"points0": {0: "n0"}, "points1": {0: "n1"}, "matches": {0: "m"}, "assignment": {0: "n0", 1: "n1"}},
        (256, 224),
    ),
    "maskrcnn": Workload(
        Detector,
        lambda side: {"image": torch.rand(3, side, side)},
        ["boxes", "labels", "scores", "masks"],
        {name: {0: "found"} for name in ("boxes", "labels", "scores", "masks")},
        (512,),
    ),
}


def load(name: str) -> nn.Module:
    torch.manual_seed(0)
    model = WORKLOADS[name].build().eval().requires_grad_(False)
    for layer in model.modules():  # all-zero biases and all-one scales would hide a dropped term
        if isinstance(layer, nn.LayerNorm):
            nn.init.uniform_(layer.weight, 0.8, 1.2)
        if isinstance(layer, (nn.LayerNorm, nn.Linear)) and layer.bias is not None:
            nn.init.normal_(layer.bias, std=0.02)
    return model


def export(name: str, model: nn.Module, path: Path) -> None:
    """Writes the model in the type, and traced on the device, that its weights have."""
    work, weight = WORKLOADS[name], next(model.parameters())
    feed = work.inputs(*work.sample)
    torch.onnx.export(
        model,
        tuple(x.to(weight) if x.is_floating_point() else x.to(weight.device) for x in feed.values()),
        path,
        input_names=list(feed),
        output_names=work.outputs,
        dynamic_axes=work.axes,
        opset_version=18 if work.dynamo else 17,
        dynamo=work.dynamo,
        verbose=False,
    )


if __name__ == "__main__":
    out = Path(sys.argv[1])
    out.mkdir(parents=True, exist_ok=True)
    for chosen in sys.argv[2:] or WORKLOADS:
        export(chosen, load(chosen), out / f"{chosen}.onnx")
        sample = WORKLOADS[chosen].inputs(*WORKLOADS[chosen].sample)
        np.savez(out / f"{chosen}.npz", **{key: value.numpy() for key, value in sample.items()})
