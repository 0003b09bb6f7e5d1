"""`/v1/embeddings` on all-MiniLM-L6-v2, with OpenAI's client, against sentence-transformers."""

import asyncio
import json
import shutil
from pathlib import Path

import numpy as np
import openai
import pytest
import tritonclient.http as triton
from huggingface_hub import hf_hub_download, snapshot_download
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules as models
from servers import serving

import precast
from precast.serve.embeddings import Embedder
from precast.serve.sentence_folder import read_recipe

WORDS = "one engine runs every shape so that no request ever waits for a compiler".split()
TEXTS = ["Good morning.", "", "  Grüße aus 東京 🙂\n", " ".join(WORDS * 30), *(" ".join(WORDS[:n]) for n in (2, 7, 13))]


@pytest.fixture(scope="module")
def encoder():
    return hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")


@pytest.fixture(scope="module")
def session(encoder):
    return precast.InferenceSession(encoder, device="cpu", cache_mode="off")


@pytest.fixture(scope="module")
def folder(tmp_path_factory, encoder):
    published = snapshot_download(
        "sentence-transformers/all-MiniLM-L6-v2", allow_patterns=["*.json", "model.safetensors"]
    )
    path = Path(shutil.copytree(published, tmp_path_factory.mktemp("embed") / "my model"))
    (path / "onnx").mkdir(exist_ok=True)
    shutil.copyfile(encoder, path / "onnx" / "model.onnx")
    return path


def assert_alike(found, expected):
    found = np.array(found)
    np.testing.assert_allclose(np.linalg.norm(found, axis=1), np.linalg.norm(expected, axis=1), 1e-4)
    cosines = (found * expected).sum(1) / np.linalg.norm(found, axis=1) / np.linalg.norm(expected, axis=1)
    assert cosines.min() >= 0.9999


def embed_apart(embedder, requests):
    async def gather():
        return await asyncio.gather(*map(embedder.embed, requests))

    return np.concatenate([vectors for vectors, _ in asyncio.run(gather())])


def test_requests_of_mixed_lengths_share_runs(session, folder):
    texts = [" ".join((WORDS * 5)[:length]) for length in np.random.default_rng(0).integers(1, 60, 128)]
    before = session.stats()["runs"]
    found = embed_apart(Embedder(session, read_recipe(folder), 32), [[text] for text in texts])
    assert session.stats()["runs"] - before <= 8
    assert_alike(found, SentenceTransformer(str(folder), device="cpu").encode(texts))


def test_strangers_share_no_scale_in_a_quantised_model(folder):
    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx")
    embedder = Embedder(precast.InferenceSession(path, device="cpu", cache_mode="off"), read_recipe(folder), 32)
    alone, beside_others = (embed_apart(embedder, [[text] for text in texts]) for texts in (TEXTS[:1], TEXTS[:3]))
    assert alone[0].tolist() == beside_others[0].tolist()


def test_every_pooling_a_dense_layer_and_a_prompt(session, folder, tmp_path):
    names = ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
    modules = [
        models.Transformer(str(folder), max_seq_length=40),
        models.Pooling(384, names),
        models.Dense(6 * 384, 24),
    ]
    peer = SentenceTransformer(modules=modules, device="cpu", prompts={"ask": "Query: "}, default_prompt_name="ask")
    peer.truncate_dim = 20
    peer.save(str(tmp_path), create_model_card=False)
    assert_alike(embed_apart(Embedder(session, read_recipe(tmp_path), 32), [TEXTS]), peer.encode(TEXTS))


def test_a_module_that_is_not_run_is_named(folder, tmp_path):
    modules = json.loads((folder / "modules.json").read_text()) + [{"type": "my.Whitening", "path": "3"}]
    (tmp_path / "modules.json").write_text(json.dumps(modules))
    with pytest.raises(ValueError, match="its modules are Transformer, Pooling, Normalize, Whitening"):
        read_recipe(tmp_path)


@pytest.mark.parametrize(
    ("file", "name", "value"),
    [
        ("sentence_bert_config.json", "max_seq_length", "128"),
        ("sentence_bert_config.json", "do_lower_case", "false"),
        ("1_Pooling/config.json", "pooling_mode_cls_token", "false"),
        ("config_sentence_transformers.json", "truncate_dim", -1),
    ],
)
def test_a_mistyped_setting_is_named(folder, tmp_path, file, name, value):
    copy = shutil.copytree(folder, tmp_path / "copy", ignore=shutil.ignore_patterns("onnx", "*.safetensors"))
    (copy / file).unlink()
    (copy / file).write_text(json.dumps({name: value}), "utf-8-sig")
    with pytest.raises(ValueError, match=f"its {name} is {json.dumps(value)}, and must be"):
        read_recipe(copy)


@pytest.fixture(scope="module")
def server(folder):
    with serving(folder.parent, folder, "--api-key=secret") as running:
        yield running


@pytest.fixture
def client(server):
    return openai.OpenAI(base_url=f"http://127.0.0.1:{server.port}/v1", api_key="secret", max_retries=0)


@pytest.mark.parametrize("more", [{}, {"encoding_format": "float"}, {"dimensions": 64}])
def test_the_openai_client_gets_sentence_transformers_vectors(client, folder, more):
    peer = SentenceTransformer(str(folder), device="cpu", truncate_dim=more.get("dimensions"))
    reply = client.embeddings.create(model="my_model", input=TEXTS, **more)
    assert [item.index for item in reply.data] == list(range(len(TEXTS)))
    assert_alike([item.embedding for item in reply.data], peer.encode(TEXTS, normalize_embeddings=True))
    assert client.embeddings.create(model="someone/my_model", input=TEXTS[0]).usage.prompt_tokens == 5
    assert [model.id for model in client.models.list()] == [client.models.retrieve("my_model").id] == ["my_model"]


@pytest.mark.parametrize(
    ("request_", "error", "field"),
    [
        ({"model": "other"}, openai.NotFoundError, "model"),
        ({"input": []}, openai.BadRequestError, "input"),
        ({"input": [[9906, 1917]]}, openai.BadRequestError, "input"),
        ({"dimensions": 385}, openai.BadRequestError, "dimensions"),
        ({"encoding_format": "hex"}, openai.BadRequestError, "encoding_format"),
    ],
)
def test_a_bad_request_names_its_field(client, request_, error, field):
    with pytest.raises(error) as caught:
        client.embeddings.create(**{"model": "my_model", "input": "a"} | request_)
    assert caught.value.param == field


def test_the_key_guards_both_protocols_but_not_the_probes(server, client):
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="guess").embeddings.create(model="my_model", input="a")
    with pytest.raises(triton.InferenceServerException, match="API key"):
        server.client().get_model_metadata("my_model")
    assert server.client().get_model_config("my_model", headers={"Authorization": "Bearer secret"})["max_batch_size"]
    assert [server.request("GET", path)[0] for path in ("/metrics", "/v2/health/ready")] == [401, 200]
