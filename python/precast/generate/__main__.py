"""`precast generate`: continues a prompt, or holds a chat in the terminal."""

import argparse
import contextlib
import dataclasses
import io
import json
import os
import sys
import warnings
from typing import Any

from .. import build
from .._flags import (
    FAILED,
    NOT_IN_CACHE,
    WRONG_USAGE,
    Parser,
    add_options,
    fail,
    flag,
    read_options,
    show_warnings_plainly,
)
from ..errors import CacheMiss, Error, InvalidArgument
from .folder import open_folder
from .generator import Generator

SETTINGS = {
    "max_new_tokens": (int, "the most tokens of a reply; by default up to the end of the context"),
    "temperature": (float, "0 takes the most likely token; by default the model's own"),
    "top_k": (int, "draws from this many of the most likely tokens"),
    "top_p": (float, "draws from the most likely tokens that together have this probability"),
    "repetition_penalty": (float, "a factor against tokens of the prompt and the reply"),
    "presence_penalty": (float, "a term against tokens of the reply"),
    "frequency_penalty": (float, "the same, for each time that a token came"),
    "seed": (int, "makes the draws repeatable"),
}


def parse_arguments() -> argparse.Namespace:
    parser = Parser("precast generate", description="Generates text from an ONNX decoder.", allow_abbrev=False)
    parser.add_argument(
        "model", metavar="MODEL", help="a folder with a decoder and its tokenizer, or a name on the Hugging Face Hub"
    )
    parser.add_argument("--prompt", metavar="TEXT", help="the text to continue; by default all of the standard input")
    parser.add_argument(
        "--chat", action="store_true", help="uses the chat template: answers --prompt, or each line typed"
    )
    parser.add_argument("--system", metavar="TEXT", help="a chat's system message")
    parser.add_argument("--chat-template", metavar="FILE", help="a Jinja file, in place of the model's own template")
    for name, (kind, text) in SETTINGS.items():
        parser.add_argument(flag(name), type=kind, metavar="N", help=text)
    parser.add_argument(
        "--stop", action="append", metavar="TEXT", help="ends a reply before this text; may be repeated"
    )
    parser.add_argument("--model-file", metavar="FILE", help="one of the folder's models, or an engine file")
    parser.add_argument("--save-engine", metavar="FILE", help="writes the engine file, and generates only if asked to")
    parser.add_argument("--explain", action="store_true", help="prints the plan, and generates only if asked to")
    parser.add_argument("--json", action="store_true", help="prints each reply as JSON, once it is whole")
    add_options(parser)
    args = parser.parse_args()
    if args.system and not args.chat:
        parser.error("--system needs --chat")
    if sys.stdin.isatty() and args.prompt is None and not (args.chat or args.save_engine or args.explain):
        parser.error("give --prompt TEXT or --chat")
    return args


def shown(text: str) -> str:
    """A model's text must not steer the terminal."""
    is_safe = not sys.stdout.isatty()
    return "".join(c if is_safe or c in "\n\t" or not (c < " " or "\x7f" <= c <= "\x9f") else "\ufffd" for c in text)


def answer(generator: Generator, prompt: Any, args: argparse.Namespace) -> str:
    settings = {name: getattr(args, name) for name in (*SETTINGS, "stop")}
    if args.json:
        (reply,) = generator.generate([prompt], **settings)
        print(json.dumps(dataclasses.asdict(reply)), flush=True)
        return reply.text
    text = ""
    try:
        for piece in generator.stream(prompt, **settings):
            print(shown(piece), end="", flush=True)
            text += piece
    except KeyboardInterrupt:  # in a chat it ends only the reply
        if not (args.chat and sys.stdin.isatty()):
            raise
    print(flush=True)
    return text


def make_room(generator: Generator, messages: list[dict[str, str]], args: argparse.Namespace) -> None:
    """Drops the oldest turns until the reply has a quarter of the context, or as much as it may take."""
    first, count, share = int(bool(args.system)), len(messages), generator.context_length // 4
    most = generator.context_length - min(args.max_new_tokens or share, share)
    while (length := len(generator.vocabulary.encode_chat(messages, {}))) > most and len(messages) > first + 1:
        del messages[first : first + 2]
    if len(messages) < count and length < generator.context_length:
        warnings.warn("the chat has filled the context, so the model forgets its oldest turns", stacklevel=1)


def chat(generator: Generator, args: argparse.Namespace) -> None:
    messages = [{"role": "system", "content": args.system}] if args.system else []
    if args.prompt is not None:
        answer(generator, [*messages, {"role": "user", "content": args.prompt}], args)
        return
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401 (without it, the terminal cuts a line at 4095 bytes)
    while True:
        try:
            line = input("> " if sys.stdin.isatty() else "")
        except EOFError:
            return
        if not line.strip():
            continue
        turns = [*messages, {"role": "user", "content": line}]
        try:
            make_room(generator, turns, args)
            messages = [*turns, {"role": "assistant", "content": answer(generator, turns, args)}]
        except InvalidArgument as error:  # in a terminal it ends only the turn
            if not sys.stdin.isatty():
                raise
            print(f"precast: error: {error}", file=sys.stderr)


def run(args: argparse.Namespace) -> None:
    options: dict[str, Any] = read_options(args)
    if args.save_engine and args.prompt is None and not (args.chat or args.explain):
        folder = open_folder(args.model, args.model_file)  # with no generator, so that --target needs no such GPU here
        build(folder.model, args.save_engine, **folder.engine_options(options))
        return
    files = {"model_file": args.model_file, "chat_template": args.chat_template}
    with Generator(args.model, max_sequences=1, **files, **options) as generator:
        if args.save_engine:
            generator.save(args.save_engine)
        if args.explain:
            print(generator.explain())
        if args.chat:
            chat(generator, args)
        elif args.prompt is not None or not args.explain:
            answer(generator, sys.stdin.read() if args.prompt is None else args.prompt, args)


def main() -> int:
    show_warnings_plainly()
    if isinstance(sys.stdin, io.TextIOWrapper) and not sys.stdin.isatty():
        sys.stdin.reconfigure(encoding="utf-8-sig", newline=None)
    try:
        run(parse_arguments())
    except BrokenPipeError:  # the reader has had enough, and there is nowhere to flush the rest to
        os._exit(141)
    except UnicodeDecodeError as error:
        fail(f"the standard input is not UTF-8: {error}", WRONG_USAGE)
    except (Error, ImportError, OSError, UnicodeError) as error:
        statuses = {CacheMiss: NOT_IN_CACHE, InvalidArgument: WRONG_USAGE}
        fail(str(error), next((status for kind, status in statuses.items() if isinstance(error, kind)), FAILED))
    except KeyboardInterrupt:
        return 130
    return 0


if __name__ == "__main__":
    sys.exit(main())
