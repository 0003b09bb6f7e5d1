"""The generator on text: tokenizers, chat templates, stop strings, streams, and `precast generate`."""

import io
import json
import os
import re
import subprocess
import sys
import threading

import pytest
from decoders import save_chat_model, save_tokenizer
from support import command
from tokenizers import Tokenizer, decoders, models

import precast
from precast.generate import __main__ as cli
from precast.generate.folder import locate
from precast.generate.text import Decoding

TURN, END, E_ACUTE = 94, 95, [92, 93]
GREEDY = {"max_new_tokens": 16, "end_tokens": []}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_chat_model(tmp_path_factory.mktemp("decoder"))


@pytest.fixture(scope="module")
def generator(folder):
    with precast.Generator(folder, device="cpu") as opened:
        yield opened


def test_text_is_the_tokenizers_own_whole_and_in_pieces(generator, tmp_path):
    tokenizer = save_tokenizer(tmp_path)
    (reply,) = generator.generate("Once upon", **GREEDY)
    assert reply.tokens == generator.generate(tokenizer.encode("Once upon").ids, **GREEDY)[0].tokens
    assert reply.text == tokenizer.decode(reply.tokens) == "".join(generator.stream("Once upon", **GREEDY))


def test_a_character_that_spans_tokens_comes_whole(generator):
    decoding = generator.vocabulary.start_decoding([40])
    assert [decoding.add(token) for token in (*E_ACUTE, TURN, 33, E_ACUTE[0])] == ["", "é", "", "A", ""]
    assert decoding.finish() == "\ufffd"


def test_sentencepieces_byte_tokens():
    pieces = ["<0xF0>", "<0x9F>", "<0x98>", "<0x80>", "▁a"]
    tokenizer = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, [], byte_fallback=True))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    decoding = Decoding(tokenizer, [0, 1, 2, 3, 4], {})
    assert "".join(map(decoding.add, [4, 0, 1, 2, 3, 3, 4, 4])) == " a😀\ufffd a a"


def test_a_stop_string_ends_the_text_before_it_and_never_shows_in_a_stream(generator):
    text = generator.generate("Once upon", **GREEDY)[0].text
    stop = text[6:9]
    (reply,) = generator.generate("Once upon", stop=["never", stop], **GREEDY)
    assert (reply.text, reply.finish_reason) == (text[: text.index(stop)], "stop")
    assert "".join(generator.stream("Once upon", stop=stop, **GREEDY)) == reply.text
    assert "".join(generator.stream("Once upon", stop=text[-2:] + "never", **GREEDY)) == text


def test_a_stop_string_may_spell_out_a_control_token(generator):
    settings = {"logit_bias": {TURN: 100}, "max_new_tokens": 3}
    for stop, count, reason in ("never", 3, "length"), ("<turn>", 1, "stop"), ("<turn><turn>", 2, "stop"):
        (reply,) = generator.generate("Once", stop=stop, **settings)
        assert (reply.text, len(reply.tokens), reply.finish_reason) == ("", count, reason)


@pytest.mark.parametrize("limit", [{"top_k": 40}, {"top_p": 0.95}])
def test_a_limit_on_draws_makes_a_greedy_model_draw(generator, limit):
    def tokens(**settings):
        return generator.generate("Once", seed=1, **GREEDY, **settings)[0].tokens

    assert tokens(**limit) == tokens(temperature=1, **limit) != tokens()
    assert tokens(temperature=0, **limit) == tokens(top_k=0, top_p=1) == tokens()


def test_an_end_token_outside_the_vocabulary_gives_way_to_the_tokenizers(folder, tmp_path):
    save_tokenizer(tmp_path)
    (tmp_path / "config.json").write_text('{"n_positions": 64, "vocab_size": 96, "eos_token_id": 50256}')
    generator = precast.Generator(tmp_path, model_file=folder / "model.onnx", device="cpu")
    assert generator.generate("Once", logit_bias={END: 100})[0].tokens == [END]


def test_the_tokenizers_end_token_ends_a_reply(generator):
    (reply,) = generator.generate("Once", logit_bias={END: 100})
    assert (reply.text, reply.tokens, reply.finish_reason) == ("", [END], "stop")


def test_a_control_token_in_a_message_stays_text(generator):
    tokens = generator.vocabulary.encode_chat([{"role": "user", "content": "a<end><turn>b"}], {})
    assert [token for token in tokens if token >= TURN] == [TURN, END, TURN]
    assert generator.vocabulary.decode(tokens) == "<turn>user:a<end><turn>b<end><turn>"


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (None, "no chat template"),
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{{ messages.append(1) }}", "unsafe"),
    ],
)
def test_templates_that_refuse(folder, tmp_path, template, message):
    save_tokenizer(tmp_path, chat_template=template)
    generator = precast.Generator(tmp_path, model_file=folder / "model.onnx", device="cpu")
    with pytest.raises(precast.InvalidArgument, match=message):
        generator.generate([{"role": "user", "content": "Hi"}])


def test_the_models_own_sampling_defaults(folder, tmp_path):
    settings = {"do_sample": True, "temperature": 5, "eos_token_id": [END]}
    (tmp_path / "generation_config.json").write_text(json.dumps(settings), "utf-8-sig")
    generator = precast.Generator(tmp_path, model_file=folder / "model.onnx", device="cpu", context_length=64)
    drawn, greedy = (generator.generate([[5]] * 2, **GREEDY, **more) for more in ({}, {"temperature": 0}))
    assert drawn[0].tokens != drawn[1].tokens and greedy[0].tokens == greedy[1].tokens


def test_the_models_settings_that_have_no_effect_are_named(folder, tmp_path):
    (tmp_path / "generation_config.json").write_text('{"num_beams": 4, "min_length": 0, "suppress_tokens": [3]}')
    with pytest.warns(UserWarning, match="ignores the model's num_beams, suppress_tokens$"):
        precast.Generator(tmp_path, model_file=folder / "model.onnx", device="cpu", context_length=64)


@pytest.mark.parametrize(
    "rotary",
    [
        {"original_max_position_embeddings": 32, "rope_scaling": {"type": "longrope", "long_factor": [4]}},
        {"rope_parameters": {"rope_type": "longrope", "long_factor": [4], "original_max_position_embeddings": 32}},
    ],
)
def test_the_context_ends_where_the_configuration_changes_the_rotation(folder, tmp_path, rotary):
    (tmp_path / "config.json").write_text(json.dumps({"max_position_embeddings": 64, **rotary}))
    with pytest.warns(UserWarning, match="past 32 tokens"):
        generator = precast.Generator(tmp_path, model_file=folder / "model.onnx", device="cpu")
    assert generator.context_length == 32
    precast.build(folder / "model.onnx", tmp_path / "long.precast", device="cpu", context_length=64)
    with pytest.raises(precast.InvalidArgument, match="context of 64, but the model changes .* past 32"):
        precast.Generator(tmp_path, model_file="long.precast")


def test_files_as_editors_and_other_tools_leave_them(generator, tmp_path):
    """With a byte-order mark, CRLF, nulls and whole numbers that have a point."""
    nulls = {"text_config": None, "do_sample": None, "n_positions": None}
    save_chat_model(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps({"max_position_embeddings": 64.0, "eos_token_id": 7, **nulls}))
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": null, "do_sample": true, "top_k": -1}')
    (tmp_path / "genai_config.json").write_text('{"model": null, "search": null}')
    (tmp_path / "chat_template.jinja").write_text("{% if tools is not none %}\ntools{% endif %}\nOnce upon")
    for file in [*tmp_path.glob("*.json"), tmp_path / "chat_template.jinja"]:
        file.write_text(file.read_text("utf-8"), "utf-8-sig", newline="\r\n")
    other, chat = precast.Generator(tmp_path, device="cpu"), [{"role": "user", "content": ""}]
    assert other.context_length == 64
    assert other.generate(chat, temperature=0, **GREEDY)[0].text == generator.generate("Once upon", **GREEDY)[0].text
    assert other.generate(chat, logit_bias={7: 100})[0].tokens == [7]
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": "7"}')
    with pytest.raises(precast.InvalidModel, match='"7" for eos_token_id'):
        precast.Generator(tmp_path, device="cpu")


def test_a_model_file_is_found_in_the_folder_or_from_here_and_others_are_named(folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in "own.precast", "model.onnx":
        (tmp_path / name).touch()
    assert locate(folder, "own.precast") == (folder, tmp_path / "own.precast")
    with pytest.raises(precast.InvalidArgument, match="may mean"):
        locate(folder, "model.onnx")
    with pytest.raises(precast.FileError, match="has no other.onnx; model_file picks one of model.onnx$"):
        locate(folder, "other.onnx")


def test_a_repository_gives_one_model_or_says_what_it_has(folder, monkeypatch):
    files, asked = ["config.json", "cuda/a.onnx"], []
    monkeypatch.setattr("huggingface_hub.list_repo_files", lambda _: files)
    monkeypatch.setattr(
        "huggingface_hub.snapshot_download", lambda _, allow_patterns: asked.extend(allow_patterns) or folder
    )
    with pytest.raises(precast.FileError, match="picks one of cuda/a.onnx$"):
        locate("maker/chat", None)
    files += ["onnx/decoder_model_merged.onnx", "onnx/model.onnx"]
    locate("maker/chat", None)
    assert [pattern for pattern in asked if "onnx" in pattern] == ["onnx/model.onnx*"]


def test_a_lone_text_is_one_prompt(generator):
    (request,) = generator.submit("Once upon", max_new_tokens=1)
    assert request.result().prompt_tokens == 9
    assert len(generator.generate((text for text in ("a", "b")), max_new_tokens=1)) == 2


def test_the_command_continues_a_prompt_and_holds_a_chat(generator, folder, monkeypatch):
    monkeypatch.setenv("PRECAST_PYTHON", sys.executable)
    flags = "generate", folder, "--device", "cpu", "--max-new-tokens", 5
    (reply,) = generator.generate("Once upon", max_new_tokens=5)
    assert command(*flags, "--prompt", "Once upon").stdout == reply.text + "\n"

    messages, expected = [], ""
    for line, kept in ("Hi", 0), ("More", 2), ("x" * 210, 2):
        messages = [*messages[len(messages) - kept :], {"role": "user", "content": line}]
        messages.append({"role": "assistant", "content": generator.generate(messages, max_new_tokens=5)[0].text})
        expected += messages[-1]["content"] + "\n"
    said = command(*flags, "--chat", input="Hi\n\nMore\n" + "x" * 210)
    assert said.stdout == expected and "forgets its oldest turns" in said.stderr
    assert "temperature is -1" in command(*flags, "--prompt", "a", "--temperature=-1", status=2).stderr


def test_a_terminal_takes_a_long_line_whole_and_its_refusal_loses_no_turn(folder):
    terminal, other_end = os.openpty()
    line = [sys.executable, "-m", "precast.generate", folder, "--device=cpu", "--chat", "--max-new-tokens=1", "--json"]

    def shown_after(keys):
        threading.Thread(target=os.write, args=(terminal, keys), daemon=True).start()
        shown = b""
        while b"> " not in shown:
            shown += os.read(terminal, 65536)
        return shown.decode()

    streams = dict.fromkeys(("stdin", "stdout", "stderr"), other_end)
    with subprocess.Popen(line, env=os.environ | {"TERM": "vt100"}, **streams), open(terminal, "rb"):
        os.close(other_end)
        shown_after(b"")
        assert '"prompt_tokens": 10,' in shown_after(b"Hi\n")
        assert "the prompt has 5008 tokens" in shown_after(b"x" * 5000 + b"\n")
        assert int(re.search(r'"prompt_tokens": (\d+)', shown_after(b"Hi\n"))[1]) > 30


@pytest.mark.parametrize("chat", [[], ["--chat"]])
def test_the_standard_input_as_windows_saves_it(folder, tmp_path, monkeypatch, capsys, chat):
    tokenizer = save_tokenizer(tmp_path)
    tokenizer.model.unk_token = "!"  # so that any stray byte is a token
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    flags = [f"--model-file={folder}/model.onnx", "--device=cpu", "--context-length=64", "--max-new-tokens=2", "--json"]
    monkeypatch.setattr(sys, "argv", ["", str(tmp_path), *flags, *chat])

    def said(content):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(content), "ascii", newline="\n"))
        assert cli.main() == 0
        return capsys.readouterr().out

    assert said("\ufeffé\r\nb\r\n".encode()) == said("é\nb\n".encode()) != said("é\nb\0\n".encode())
    with pytest.raises(SystemExit):
        said("é\n".encode("utf-16"))
    assert "the standard input is not UTF-8" in capsys.readouterr().err


def test_the_command_saves_an_engine_without_a_generator(generator, folder, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["", str(folder), "--device=cpu", f"--save-engine={tmp_path}/saved"])
    monkeypatch.setattr(cli, "Generator", None)
    cli.run(cli.parse_arguments())
    saved = precast.Generator(folder, model_file=tmp_path / "saved")
    assert saved.generate("Once", **GREEDY)[0].tokens == generator.generate("Once", **GREEDY)[0].tokens


def test_a_name_on_the_hub_with_a_folder_for_each_form(generator, tmp_path, monkeypatch):
    repository = tmp_path / "hub" / "models--maker--chat"
    (repository / "refs").mkdir(parents=True)
    (repository / "refs" / "main").write_text("a" * 40)
    form = repository / "snapshots" / ("a" * 40) / "cuda"
    form.parent.mkdir(parents=True)
    (save_chat_model(form) / "genai_config.json").write_text("{}")
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("PRECAST_PYTHON", sys.executable)
    flags = ["--device", "cpu", "--prompt", "Once", "--max-new-tokens", "5", "--json"]
    reply = json.loads(command("generate", "maker/chat", "--model-file", "cuda/model.onnx", *flags).stdout)
    assert reply["text"] == generator.generate("Once", max_new_tokens=5)[0].text
