"""The generator on token ids: its answers whatever shares a step, its sampling, and bad requests."""

import sys
import threading
import time

import numpy as np
import onnx
import pytest
from decoders import CONTEXT, LAYERS, WIDTH, WORDS, Decoder, check_greedy, log_softmax, prompt_of, start

import precast

DECODER = Decoder()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return DECODER.save(tmp_path_factory.mktemp("decoder"))


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


# ---- Answers ----


@pytest.mark.parametrize("form", ["genai", "optimum"])
@pytest.mark.parametrize("window", [None, 20])
def test_greedy_tokens_alone_in_a_ragged_batch_and_after_a_shared_prefix(device, tmp_path, form, window):
    decoder = Decoder(form, window)
    generator = start(decoder.save(tmp_path), device)
    built = generator.stats()
    long = prompt_of(130)
    check_greedy(generator, [long], decoder=decoder)
    prompts = [prompt_of(1), prompt_of(61), long[:70] + prompt_of(5), prompt_of(9), long[:128]]
    replies = check_greedy(generator, prompts, decoder=decoder)
    assert [reply.reused_tokens for reply in replies] == [0, 0, 64, 0, 64]
    after = generator.stats()
    assert all(after[name] == built[name] for name in ("kernels_compiled", "tactics_timed", "graph_captures"))


@pytest.mark.parametrize("form", ["genai", "optimum"])
def test_a_decoding_step_reads_its_pages_with_a_kernel_for_attention(gpu, tmp_path, form):
    """A general map would give the same tokens, many times more slowly."""
    generator = start(Decoder(form).save(tmp_path), gpu)
    assert generator.explain().count("tactic decode.grouped.fused") == LAYERS
    check_greedy(generator, [prompt_of(70), prompt_of(3)], decoder=Decoder(form))


def test_a_page_is_shared_only_after_the_same_pages_and_with_the_same_salt(folder):
    generator = start(folder, "cpu")
    first, other, second = (prompt_of(192)[at : at + 64] for at in (0, 64, 128))

    def reused(prompt, **settings):
        return generator.generate([[*prompt, 1]], max_new_tokens=1, **settings)[0].reused_tokens

    assert [reused(first + second), reused(other), reused(other + second), reused(second)] == [0, 0, 64, 0]
    assert [reused(first + second, cache_salt=salt) for salt in ("", "a", "b", "a")] == [128, 0, 0, 128]
    with pytest.raises(precast.InvalidArgument, match="cache_salt"):
        reused(first, cache_salt=1)


def test_requests_that_are_pushed_out_of_a_full_cache_are_computed_again(device, folder):
    generator = start(folder, device, cache_tokens=192)
    check_greedy(generator, [prompt_of(58 + i) for i in range(5)], 12)
    stats = generator.stats()
    assert stats["preemptions"] > 0
    assert (stats["cache_tokens_in_use"], stats["running"], stats["waiting"]) == (0, 0, 0)


@pytest.mark.parametrize("form", ["genai", "optimum"])
def test_a_float32_decoder_in_fp16(device, tmp_path, form):
    generator = start(Decoder(form).save(tmp_path), device, precision="fp16")
    check_greedy(generator, [prompt_of(70), prompt_of(3)], slack=0.05)


def test_an_overflow_moves_to_the_wide_plan_and_loses_no_request(device, tmp_path):
    decoder = Decoder()
    decoder.weights["o0"] *= 3e4
    generator = start(decoder.save(tmp_path), device, precision="fp16")
    check_greedy(generator, [prompt_of(7), prompt_of(3)], decoder=decoder, slack=0.05)


def test_a_value_too_large_for_the_cache_fails_and_says_why(device, tmp_path):
    decoder = Decoder()
    decoder.weights["v0"] *= 6e4
    with pytest.raises(precast.OutOfRange, match="float16"):
        start(decoder.save(tmp_path), device, precision="fp16").generate(prompt_of(7), max_new_tokens=2)


def without(token, prompt):
    return [own for own in prompt if own != token]


@pytest.mark.parametrize(
    ("value", "precision", "cause"),
    [(np.nan, "fp32", "NaN or infinite"), (-np.nan, "fp32", "NaN or infinite"), (1e3, "fp16", "float16")],
)
def test_a_request_that_fails_in_a_step_disturbs_no_other(device, tmp_path, value, precision, cause):
    """Only the token 5 has the first channel, which makes NaN or a value too large for the cache."""
    decoder = Decoder()
    decoder.weights["table"][:, 0] = decoder.weights["head"][:, 5] = 0
    decoder.weights["table"][5, 0] = value
    decoder.weights["v0"][0] = 3e4
    generator = start(decoder.save(tmp_path), device, precision=precision, cache_tokens=256)
    prompts = [without(5, prompt_of(9)), [7] * 40 + [5, 8], without(5, prompt_of(60))]
    for settings in {}, {"temperature": 1, "top_k": 1, "top_p": 0.5}:
        first, failing, last = generator.submit(prompts, max_new_tokens=4, **settings)
        with pytest.raises(precast.OutOfRange, match=cause):
            failing.result()
        replies = [first.result(), last.result()]
        alone = check_greedy(generator, prompts[::2] * 2, 4, decoder, slack=0.05)  # also in the pages that it has left
        assert [reply.tokens for reply in replies] == [reply.tokens for reply in alone[:2]]


@pytest.mark.parametrize("value", [np.nan, -np.nan, np.inf])
def test_one_logit_that_is_not_finite_fails_a_draw_too(device, tmp_path, value):
    model, bias = DECODER.model(), np.zeros(WORDS, np.float32)
    bias[WORDS - 3] = value
    model.graph.initializer.append(onnx.numpy_helper.from_array(bias, "bias"))
    model.graph.node[-1].output[0] = "products"
    model.graph.node.append(onnx.helper.make_node("Add", ["products", "bias"], ["logits"]))
    onnx.save(model, DECODER.save(tmp_path) / "model.onnx")
    generator = start(tmp_path, device)
    drawn = [{"temperature": 1} | limit for limit in ({}, {"top_k": 1}, {"top_k": 5}, {"top_p": 0.5})]
    for settings in [{}], *([{}, one] for one in drawn):
        for request in [generator.submit([prompt_of(3)], max_new_tokens=2, **one)[0] for one in settings]:
            with pytest.raises(precast.OutOfRange, match="NaN or infinite"):
                request.result()


def test_each_failure_keeps_its_own_cause(tmp_path):
    decoder = Decoder()
    decoder.weights["table"][:, 0] = decoder.weights["head"][:, 5:7] = 0
    decoder.weights["table"][5:7, 0] = np.nan, 1e3
    decoder.weights["v0"][0] = 3e4
    generator, failing = start(decoder.save(tmp_path), precision="fp16"), []

    def fail_twice_before_the_next_read(*_):
        failing.extend(generator.submit([[5], [6]], max_new_tokens=2))
        while (counters := generator.stats())["running"] + counters["waiting"]:
            time.sleep(0.01)

    generator.submit([7], fail_twice_before_the_next_read, max_new_tokens=1)[0].result()
    for request, cause in zip(failing, ["NaN or infinite", "too large for float16"], strict=True):
        with pytest.raises(precast.OutOfRange, match=cause):
            request.result()


def test_a_listener_that_exits_ends_only_its_own_request(folder):
    generator = start(folder)
    (request,) = generator.submit(prompt_of(4), lambda *_: sys.exit())
    with pytest.raises(SystemExit):
        request.result()
    check_greedy(generator, [prompt_of(5)])


def test_threads_join_and_leave(folder):
    generator, failures = start(folder, cache_tokens=384), []

    def work(seed):
        try:
            for length in 5, 70, 33:
                check_greedy(generator, [prompt_of(length, seed % 4)], 3 + seed)
        except BaseException as failure:
            failures.append(failure)

    threads = [threading.Thread(target=work, args=(seed,)) for seed in range(12)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert not failures


def test_an_end_token_and_the_end_of_the_context(device, folder):
    generator = start(folder, device)
    (free,) = generator.generate(prompt_of(5), max_new_tokens=6)
    (ended,) = generator.generate(prompt_of(5), end_tokens=[free.tokens[3]])
    assert (ended.tokens, ended.finish_reason) == (free.tokens[: free.tokens.index(free.tokens[3]) + 1], "stop")
    (full,) = generator.generate(prompt_of(CONTEXT - 3), max_new_tokens=50)
    assert (len(full.tokens), full.finish_reason) == (3, "length")


def test_a_cancelled_request_frees_its_pages(folder):
    generator = start(folder, max_sequences=1)
    first, waiting = generator.submit([prompt_of(3), prompt_of(4)], lambda request, _: request.cancel())
    waiting.cancel()
    assert {first.result().finish_reason, waiting.result().finish_reason} <= {"cancelled", "length"}
    assert waiting.reply.finish_reason == "cancelled"
    wait_until(lambda: generator.stats()["cache_tokens_in_use"] == 0)


# ---- Sampling ----


def check_draws(generator, top_k, top_p, count, places=range(WORDS)):
    """`places` are the generator's tokens for the decoder's."""
    prompt, temperature = prompt_of(1), 1.5
    probabilities = np.exp(log_softmax(DECODER.logits(prompt)[0] / temperature))
    order = np.argsort(-probabilities)[: top_k or WORDS]
    shares = probabilities[order] / probabilities[order].sum()
    kept = order[np.cumsum(shares) - shares < top_p]
    expected = np.zeros(WORDS)
    expected[kept] = probabilities[kept] / probabilities[kept].sum()
    settings = {"max_new_tokens": 1, "temperature": temperature, "top_k": top_k, "top_p": top_p}
    requests = [generator.submit([prompt], seed=seed, **settings)[0] for seed in range(count)]
    seen = np.bincount([places.index(request.result().tokens[0]) for request in requests], minlength=WORDS)
    assert not seen[expected == 0].any()
    assert seen[count * expected > 8].all()
    assert (np.abs(seen - count * expected) <= 4.5 * np.sqrt(count * expected * (1 - expected)) + 1).all()


@pytest.mark.parametrize(
    ("top_k", "top_p", "precision"),
    [(0, 1, "fp32"), (5, 1, "fp32"), (0, 0.6, "fp32"), (12, 0.7, "fp32"), (1, 1, "fp32"), (70, 0.9, "fp16")],
)
def test_draws_follow_the_kept_probabilities(device, folder, top_k, top_p, precision):
    generator = start(folder, device, max_sequences=48, cache_tokens=48 * 64, precision=precision)
    check_draws(generator, top_k, top_p, 400)


@pytest.mark.parametrize(("sequences", "precision"), [(8, "fp16"), (24, "fp32"), (48, "fp16")])
def test_draws_from_a_vocabulary_that_blocks_share(gpu, tmp_path, sequences, precision):
    words, model = 70_000, DECODER.model()
    places = np.random.default_rng(0).permutation(words)[:WORDS].tolist()
    head, bias = np.zeros((WIDTH, words), np.float32), np.full(words, -60, np.float32)
    head[:, places], bias[places] = DECODER.weights["head"], 0
    model.graph.initializer.extend(map(onnx.numpy_helper.from_array, [head, bias], ["wide_head", "bias"]))
    model.graph.node[-1].CopyFrom(onnx.helper.make_node("MatMul", ["n", "wide_head"], ["products"]))
    model.graph.node.append(onnx.helper.make_node("Add", ["products", "bias"], ["logits"]))
    model.graph.output[0].type.tensor_type.shape.dim[2].dim_value = words
    onnx.save(model, DECODER.save(tmp_path) / "model.onnx")
    generator = start(tmp_path, gpu, max_sequences=sequences, cache_tokens=sequences * 64, precision=precision)
    check_draws(generator, 12, 0.7, 96, places)


def test_a_seed_gives_the_same_draws_whatever_shares_the_step(device, folder):
    generator = start(folder, device)
    settings = {"max_new_tokens": 10, "temperature": 2.0, "top_p": 0.95}
    (alone,) = generator.generate(prompt_of(4), seed=7, **settings)
    greedy = generator.submit([prompt_of(50)], max_new_tokens=10)
    assert generator.generate([prompt_of(30), prompt_of(4)], seed=7, **settings)[1].tokens == alone.tokens
    assert greedy[0].result().tokens == generator.generate(prompt_of(50), max_new_tokens=10)[0].tokens
    others = generator.generate([prompt_of(4)] * 2, **settings) + generator.generate(prompt_of(4), seed=8, **settings)
    assert len({tuple(reply.tokens) for reply in [alone, *others]}) == 4


def check_edited(prompt, reply, repetition_penalty=1, presence_penalty=0, frequency_penalty=0, logit_bias=None):
    steps = zip(DECODER.logits_of_reply(prompt, reply.tokens), reply.logprobs, strict=True)
    for i, (logits, score) in enumerate(steps):
        mentioned = list({*prompt, *reply.tokens[:i]})
        logits[mentioned] *= np.where(logits[mentioned] < 0, repetition_penalty, 1 / repetition_penalty)
        counts = np.bincount(reply.tokens[:i], minlength=WORDS)
        logits -= presence_penalty * (counts > 0) + frequency_penalty * counts
        for token, term in (logit_bias or {}).items():
            logits[token] += term
        best = np.argsort(-logits)[:3]
        assert score.token == best[0] and [token for token, _ in score.best] == best.tolist()
        np.testing.assert_allclose(
            [score.logprob, *(x for _, x in score.best)], log_softmax(logits)[[best[0], *best]], atol=2e-4
        )


BIAS = {3: 6.0, 50: -4.0}
# A prompt's length, the reply's, and the settings. The rows move as replies end.
MIXED_EDITS = [
    (40, 5, {"repetition_penalty": 1.3, "presence_penalty": 0.4, "frequency_penalty": 0.7, "logit_bias": BIAS}),
    (9, 7, {"repetition_penalty": 1.3, "logit_bias": BIAS}),
    (20, 10, {"logit_bias": BIAS}),
    (3, 14, {"repetition_penalty": 1.5}),
]
# A reward makes the last token one that has an edit already. The edits outgrow their first room on the way.
REPETITIONS = [(length, 14, {"repetition_penalty": factor}) for length, factor in ((100, 0.5), (99, 1.2), (55, 1.5))]


@pytest.mark.parametrize("cases", [MIXED_EDITS, REPETITIONS], ids=["mixed", "repetitions"])
def test_penalties_biases_and_log_probabilities(device, folder, cases):
    """Where it can, a GPU edits a step's logits before the host knows the tokens of the step before."""
    submit = start(folder, device).submit
    requests = [submit([prompt_of(size)], max_new_tokens=most, logprobs=3, **edits)[0] for size, most, edits in cases]
    for (size, _, edits), request in zip(cases, requests, strict=True):
        check_edited(prompt_of(size), request.result(), **edits)


# ---- Engines ----


def test_a_frozen_cache_an_engine_file_and_explain(device, folder, tmp_path, cache_dir):
    with pytest.raises(precast.CacheMiss):
        start(folder, device, cache_mode="frozen")
    generator = start(folder, device)
    assert "attention" in generator.explain()
    generator.save(tmp_path / "step.precast")
    for other in (
        start(folder, device, cache_mode="frozen"),
        start(folder, device, model_file=tmp_path / "step.precast"),
    ):
        check_greedy(other, [prompt_of(5)])
        assert other.stats()["builds"] == 0


@pytest.mark.parametrize(("option", "value"), [("precision", "bf16"), ("context_length", 128)])
def test_a_frozen_miss_blames_the_option_and_not_the_graph(folder, cache_dir, option, value):
    start(folder, "cpu")
    with pytest.raises(precast.CacheMiss, match=rf"\.precast, the option {option} is"):
        start(folder, "cpu", cache_mode="frozen", **{option: value})


@pytest.mark.parametrize(
    ("form", "key"), [("genai", "502375bbe6cbeb9faa96ee61cc6904c1"), ("optimum", "b308edcf07cdb13c7cc60785be4edfd0")]
)
def test_the_rewritten_graph_keeps_its_key(tmp_path, form, key):
    """Another rewriting of the same file would miss in every frozen cache, and fit no stripped engine file."""
    start(Decoder(form).save(tmp_path / "decoder"), "cpu").save(tmp_path / "step.precast")
    assert precast.InferenceSession(tmp_path / "step.precast", device="cpu").manifest()["key"]["graph"] == key


# ---- Bad input ----


@pytest.mark.parametrize(
    ("prompt", "settings", "message"),
    [
        (prompt_of(CONTEXT), {}, "256 tokens, which leaves no room in a context of 256"),
        ([], {}, "the prompt is empty"),
        ([1, WORDS], {}, "the id 96, but the model's vocabulary has 96"),
        ([1, -1], {}, "ids of the model's vocabulary"),
        ([1.5], {}, "ids of the model's vocabulary"),
        ([1, [2, 3]], {}, "ids of the model's vocabulary"),
        ([1], {"logit_bias": [1]}, "logit_bias must be a mapping"),
        (7, {}, "a prompt is text"),
        ([1], {"temperature": -1}, "temperature is -1"),
        ([1], {"temperature": float("nan")}, "temperature is nan"),
        ([1], {"top_p": 0}, "top_p is 0"),
        ([1], {"top_p": 1.5}, "top_p is 1.5"),
        ([1], {"top_k": -2}, "top_k is -2"),
        ([1], {"max_new_tokens": 0}, "max_new_tokens is 0"),
        ([1], {"logprobs": 21}, "logprobs is 21"),
        ([1], {"logit_bias": {WORDS: 1}}, "the biased tokens"),
        ([1], {"presence_penalty": 3}, "presence_penalty is 3"),
        ([1], {"max_tokens": 3}, "no setting 'max_tokens'"),
    ],
)
def test_a_bad_request_is_named_and_disturbs_no_other(folder, prompt, settings, message):
    generator = start(folder)
    (running,) = generator.submit([prompt_of(5)], max_new_tokens=30)
    with pytest.raises(precast.InvalidArgument, match=message):
        generator.generate([[2], prompt], **settings)
    assert len(running.result().tokens) == 30
    assert generator.stats()["requests"] == 1


def test_missing_files(folder, tmp_path):
    with pytest.raises(precast.FileError, match="has no ONNX file; export one"):
        start(tmp_path)
    with pytest.raises(precast.FileError, match="no file or folder"):
        start(tmp_path / "absent")
    with pytest.raises(precast.FileError, match="no tokenizer.json"):
        start(folder).generate("Hello")
    with pytest.raises(precast.InvalidArgument, match="the model's own is 256"):
        start(folder, context_length=300)
    with pytest.raises(precast.InvalidArgument, match="max_sequences is 2.5"):
        start(folder, max_sequences=2.5)
    with pytest.raises(precast.InvalidArgument, match="is a file itself"):
        start(folder / "model.onnx", model_file="other.onnx")
