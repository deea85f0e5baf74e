"""`moonlet chat`. Only the answer goes to standard output, so that it can be piped."""

import contextlib
import itertools
import os
import re
import shlex
import sys
from collections.abc import Callable, Generator, Iterator, Sequence
from pathlib import Path
from typing import TextIO, cast

from moonlet.common.errors import EngineError, MoonletError, RequestError
from moonlet.common.sampling import SamplingParams
from moonlet.entrypoints.cli.commands import ChatCommandOptions
from moonlet.entrypoints.cli.interrupts import leaving_on_interrupt
from moonlet.entrypoints.cli.launch import LaunchLine
from moonlet.entrypoints.cli.load import Client
from moonlet.entrypoints.cli.remote import remote_events
from moonlet.entrypoints.cli.saving import write_atomically
from moonlet.inputs.chat.conversation import Conversation, Media, Message
from moonlet.inputs.chat.events import Audio, Event, Finish, Reasoning, Text
from moonlet.inputs.chat.messages import compact
from moonlet.inputs.media.kind import as_text, media_kind
from moonlet.inputs.media.sound_files import Format, SoundWriter

Part = str | Media
Answer = Callable[[Conversation], Generator[Event, None, None]]

_HELP = "Type a message. /file PATH attaches a file to the next one, /clear starts over, and /exit or Ctrl-D leaves."
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # with these, a reply could command the terminal
_SOUND_FORMATS = ("wav", "mp3", "flac", "opus")


def run(launch: LaunchLine[ChatCommandOptions]) -> None:
    """Everything that can be wrong with the command line is checked before the model loads."""
    options = launch.options
    paths = list(options.inputs)
    prompt = [paths.pop(0)] if paths and not _is_file(paths[0]) else []
    attached = [_read(path) for path in paths]
    piped = not sys.stdin.isatty()
    if piped:
        data = sys.stdin.buffer.read()
        if data.strip():
            attached.append(_part(data, "standard input"))
        if not attached and not prompt:
            raise RequestError("There is nothing to answer: give a prompt, as an argument or on standard input.")
    if options.voice and not options.speak:
        raise RequestError("needs --speak, with the file to write", "--voice")
    speech_files = _SpeechFiles(options.speak, options.overwrite) if options.speak else None
    params = SamplingParams(max_tokens=options.max_tokens, temperature=options.temperature)

    with _answering(launch, params) as answer:
        chat = _TerminalChat(answer, options, speech_files)
        if piped or prompt:
            chat.ask([*attached, *prompt])
        else:
            _converse(chat, attached)


@contextlib.contextmanager
def _answering(launch: LaunchLine[ChatCommandOptions], params: SamplingParams) -> Iterator[Answer]:
    url = launch.options.url
    if url:
        client = Client(url, launch.settings.model.model, launch.options.api_key or os.environ.get("OPENAI_API_KEY"))
        yield lambda conversation: remote_events(client, conversation, params)
        return
    with leaving_on_interrupt():
        from moonlet.engine.engine import Engine  # torch takes seconds, and a client needs none

    with contextlib.closing(Engine(launch.settings, trusted=True)) as engine:
        yield lambda conversation: engine.replies([engine.request(conversation, params)]).events()


class _SpeechFiles:
    """The first spoken answer goes to the file that --speak names, and later ones to numbered files beside it."""

    def __init__(self, name: str, overwrite: bool) -> None:
        self._first = Path(name).expanduser()
        self._format = self._first.suffix[1:].lower()
        self._saved = 0
        if self._format not in _SOUND_FORMATS or not self._first.parent.is_dir():
            endings = ", ".join(_SOUND_FORMATS)
            raise RequestError(f"must be a file in a folder that exists, ending in {endings}", "--speak")
        if self._first.is_file() and self._first.stat().st_size and not overwrite:
            raise RequestError(f"{name} exists. Name another file, or add --overwrite to replace it", "--speak")

    def save(self, pieces: Sequence[Audio]) -> None:
        path = self._next_path()
        writer = SoundWriter(cast(Format, self._format), pieces[0].sample_rate, streaming=False)
        try:
            write_atomically(path, writer.write(b"".join(piece.pcm for piece in pieces)) + writer.close())
        except OSError as error:
            raise RequestError(f"cannot write {path}: {error.strerror}", "--speak") from None
        self._saved += 1
        _aside(f"The speech is in {path}.\n")

    def _next_path(self) -> Path:
        """The user has not named the numbered files, so none of them is ever replaced."""
        if not self._saved:
            return self._first
        numbered = (self._first.with_stem(f"{self._first.stem}-{number}") for number in itertools.count(2))
        return next(path for path in numbered if not path.exists())


class _TerminalChat:
    def __init__(self, answer: Answer, options: ChatCommandOptions, speech_files: _SpeechFiles | None) -> None:
        self._answer = answer
        self._options = options
        self._speech_files = speech_files
        self.clear()

    def clear(self) -> None:
        self._messages = [Message("system", self._options.system)] if self._options.system else []

    def ask(self, parts: Sequence[Part]) -> None:
        options = self._options
        media = [part for part in parts if isinstance(part, Media)]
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
                _show(stream, events)
        finally:
            # What was said before Ctrl-C is part of the conversation too.
            if events:
                print(flush=True)
                self._remember(question, events)
        if isinstance(events[-1], Finish) and events[-1].reason == "length":
            _aside("The reply was cut off at its limit.\n")

    def _remember(self, question: Message, events: Sequence[Event]) -> None:
        text = "".join(event.text for event in events if isinstance(event, Text))
        reasoning = "".join(event.text for event in events if isinstance(event, Reasoning))
        self._messages += [question, Message("assistant", text, reasoning=reasoning)]
        speech = [event for event in events if isinstance(event, Audio)]
        if speech and self._speech_files:
            self._speech_files.save(speech)


def _converse(chat: _TerminalChat, attached: list[Part]) -> None:
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401 (it gives `input` a history and editing)
    _aside(_HELP + "\n")
    while True:
        try:
            line = input("> ").strip()
            command, _, rest = line.partition(" ")
            if command in ("/exit", "/quit", "/bye"):
                return
            if command == "/clear":
                chat.clear()
                attached = []
            elif command == "/file":
                # A terminal quotes the name of a file that is dragged into it.
                paths = [rest] if _is_file(rest) else shlex.split(rest)
                attached += [_read(path) for path in paths]
            elif command == "/help":
                _aside(_HELP + "\n")
            elif line or attached:
                parts = [*attached, line]
                attached = []
                chat.ask(parts)
        except EOFError:
            print()
            return
        except KeyboardInterrupt:
            print()
        except EngineError:
            raise
        except (MoonletError, ValueError) as error:  # the request was refused, or quotes do not close
            print(error, file=sys.stderr)


def _show(stream: Iterator[Event], shown: list[Event]) -> None:
    """Prints each event, and adds it to `shown`."""
    reasoning = False
    for event in stream:
        if isinstance(event, Reasoning):
            _aside(event.text)
            reasoning = True
        elif isinstance(event, Text):
            if reasoning:
                _aside("\n\n")
            _write(sys.stdout, event.text)
            reasoning = False
        shown.append(event)


def _aside(text: str) -> None:
    """Writes to standard error, dimmed on a terminal."""
    _write(sys.stderr, text, "\033[2m{}\033[0m")


def _write(file: TextIO, text: str, style: str = "{}") -> None:
    text = style.format(_CONTROL.sub("", text)) if file.isatty() else text
    encoding = file.encoding or "utf-8"
    print(text.encode(encoding, "replace").decode(encoding), end="", file=file, flush=True)


def _is_file(word: str) -> bool:
    with contextlib.suppress(OSError, RuntimeError, ValueError):  # a prompt may be too long for a name, or start with ~
        return Path(word).expanduser().is_file()
    return False


def _read(path: str) -> Part:
    try:
        return _part(Path(path).expanduser().read_bytes(), path)
    except (OSError, RuntimeError) as error:
        cause = getattr(error, "strerror", error)
        raise RequestError(f"Cannot read {path} ({cause}). A prompt of several words needs quotes.") from None


def _part(data: bytes, name: str) -> Part:
    try:
        text = as_text(data)
        return Media(media_kind(data), data, name) if text is None else text
    except RequestError as error:
        raise error.at(name) from None
