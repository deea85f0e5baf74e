"""`moonlet chat`. Only the answer goes to standard output, so that it can be piped."""

import contextlib
import os
import re
import shlex
import sys
from collections.abc import Callable, Generator, Iterator, Sequence
from pathlib import Path
from typing import TextIO, cast

from moonlet.common.errors import EngineError, MoonletError, RequestError
from moonlet.common.sampling import SamplingParams
from moonlet.entrypoints.cli.commands import ChatOptions
from moonlet.entrypoints.cli.interrupts import leaving_on_interrupt
from moonlet.entrypoints.cli.launch import Launch
from moonlet.entrypoints.cli.load import Client
from moonlet.entrypoints.cli.remote import remote_events
from moonlet.inputs.chat.conversation import Conversation, Media, Message
from moonlet.inputs.chat.events import Audio, Event, Finish, Reasoning, Text
from moonlet.inputs.chat.messages import compact
from moonlet.inputs.media.kind import as_text, media_kind
from moonlet.inputs.media.sound_files import Format, SoundWriter

Part = str | Media
Answer = Callable[[Conversation], Generator[Event, None, None]]

_HELP = "Type a message. /file PATH attaches a file to the next one, /clear starts over, and /exit or Ctrl-D leaves."
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # with which a reply could command the terminal
_SOUND_FORMATS = ("wav", "mp3", "flac", "opus")


def run(launch: Launch[ChatOptions]) -> None:
    options, piped = launch.options, not sys.stdin.isatty()
    prompt, paths = (
        ([], options.inputs) if _is_file(options.inputs[:1]) else ([*options.inputs[:1]], options.inputs[1:])
    )
    # What can be wrong with the line shows before the model loads.
    parts = [_read(path) for path in paths]
    if piped and (data := sys.stdin.buffer.read()).strip():
        parts.append(_part(data, "standard input"))
    if piped and not parts + prompt:
        raise RequestError("There is nothing to answer: give a prompt, as an argument or on standard input.")
    if options.voice and not options.speak:
        raise RequestError("needs --speak, with the file to write", "--voice")
    if options.speak and (
        Path(options.speak).suffix[1:].lower() not in _SOUND_FORMATS or not Path(options.speak).parent.is_dir()
    ):
        raise RequestError(f"must be a file in a folder that exists, ending in {', '.join(_SOUND_FORMATS)}", "--speak")
    params = SamplingParams(max_tokens=options.max_tokens, temperature=options.temperature)

    with _answering(launch, params) as answer:
        chat = _Chat(answer, options)
        chat.ask([*parts, *prompt]) if piped or prompt else _converse(chat, parts)


@contextlib.contextmanager
def _answering(launch: Launch[ChatOptions], params: SamplingParams) -> Iterator[Answer]:
    if url := launch.options.url:
        client = Client(url, launch.settings.model.model, launch.options.api_key or os.environ.get("OPENAI_API_KEY"))
        yield lambda conversation: remote_events(client, conversation, params)
        return
    with leaving_on_interrupt():
        from moonlet.engine.engine import Engine  # torch takes seconds, and a client needs none

    with contextlib.closing(Engine(launch.settings, trusted=True)) as engine:
        yield lambda conversation: engine.replies([engine.request(conversation, params)]).events()


class _Chat:
    def __init__(self, answer: Answer, options: ChatOptions) -> None:
        self._answer, self._options = answer, options
        self._sounds = 0
        self.clear()

    def clear(self) -> None:
        self._messages = [Message("system", self._options.system)] if self._options.system else []

    def ask(self, parts: Sequence[Part]) -> None:
        options, media = self._options, [part for part in parts if isinstance(part, Media)]
        text = "\n\n".join(part.strip("\n") for part in parts if isinstance(part, str) and part)
        question = Message("user", compact([*media, text] if text else media))
        conversation = Conversation(
            [*self._messages, question],
            template_variables={} if options.thinking is None else {"thinking": options.thinking},
            voice=(options.voice or "") if options.speak else None,
        )
        events: list[Event] = []
        try:
            with contextlib.closing(self._answer(conversation)) as stream:
                for event in stream:
                    _show(event, events)
        finally:  # what was said before Ctrl-C is part of the conversation too
            if events:
                print(flush=True)
                said = ["".join(each.text for each in events if isinstance(each, kind)) for kind in (Text, Reasoning)]
                self._messages += question, Message("assistant", said[0], reasoning=said[1])
                self._save([event for event in events if isinstance(event, Audio)])
        if isinstance(finish := events[-1], Finish) and finish.reason == "length":
            _aside("The reply was cut off at its limit.\n")

    def _save(self, pieces: Sequence[Audio]) -> None:
        if not (pieces and self._options.speak):
            return
        path, self._sounds = Path(self._options.speak), self._sounds + 1
        path = path.with_stem(f"{path.stem}-{self._sounds}") if self._sounds > 1 else path
        writer = SoundWriter(cast(Format, path.suffix[1:].lower()), pieces[0].sample_rate, streaming=False)
        try:
            path.write_bytes(writer.write(b"".join(piece.pcm for piece in pieces)) + writer.close())
        except OSError as error:
            raise RequestError(f"cannot write {path}: {error.strerror}", "--speak") from None
        _aside(f"The speech is in {path}.\n")


def _converse(chat: _Chat, attached: list[Part]) -> None:
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401 (it gives `input` a history and editing)
    _aside(_HELP + "\n")
    while True:
        try:
            line = input("> ").strip()
            command, _, rest = line.partition(" ")
            if command in ("/exit", "/quit", "/bye"):
                return None
            if command == "/clear":
                chat.clear()
                attached = []
            elif command == "/file":  # a terminal quotes a file that is dragged into it
                attached += [_read(path) for path in ([rest] if _is_file([rest]) else shlex.split(rest))]
            elif command == "/help":
                _aside(_HELP + "\n")
            elif line or attached:
                parts, attached = [*attached, line], []
                chat.ask(parts)
        except EOFError:
            return print()
        except KeyboardInterrupt:
            print()
        except EngineError:
            raise
        except (MoonletError, ValueError) as error:  # a refusal, or quotes that do not close
            print(error, file=sys.stderr)


def _show(event: Event, earlier: list[Event]) -> None:
    if isinstance(event, Reasoning):
        _aside(event.text)
    elif isinstance(event, Text):
        if isinstance(
            next((each for each in reversed(earlier) if isinstance(each, Text | Reasoning)), None), Reasoning
        ):
            _aside("\n\n")
        _write(sys.stdout, event.text)
    earlier.append(event)


def _aside(text: str) -> None:
    _write(sys.stderr, text, "\033[2m{}\033[0m")


def _write(file: TextIO, text: str, style: str = "{}") -> None:
    text = style.format(_CONTROL.sub("", text)) if file.isatty() else text
    encoding = file.encoding or "utf-8"
    print(text.encode(encoding, "replace").decode(encoding), end="", file=file, flush=True)


def _is_file(words: Sequence[str]) -> bool:
    with contextlib.suppress(OSError, RuntimeError, ValueError):  # a prompt may be too long for a name, or start with ~
        return any(Path(word).expanduser().is_file() for word in words)
    return False


def _read(path: str) -> Part:
    try:
        return _part(Path(path).expanduser().read_bytes(), path)
    except (OSError, RuntimeError) as error:
        cause = getattr(error, "strerror", error)
        raise RequestError(f"Cannot read {path} ({cause}). A prompt of several words needs quotes.") from None


def _part(data: bytes, name: str) -> Part:
    try:
        return text if (text := as_text(data)) is not None else Media(media_kind(data), data, name)
    except RequestError as error:
        raise error.at(name) from None
