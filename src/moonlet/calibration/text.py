"""The sequences of tokens that a model is calibrated on: the user's text, or text that the model writes itself."""

import queue
from collections.abc import Sequence
from itertools import cycle, islice
from pathlib import Path

from moonlet.calibration.prompts import OPENINGS, REQUESTS
from moonlet.common.errors import LoadError, MoonletError
from moonlet.common.sampling import SamplingParams
from moonlet.common.text import decoded
from moonlet.config.engine import EngineConfig
from moonlet.engine.engine import Engine
from moonlet.engine.outputs import Output
from moonlet.inputs.chat.conversation import Conversation, Message
from moonlet.inputs.chat.events import Finish, Token
from moonlet.inputs.chat.tokenizer import Tokenizer
from moonlet.inputs.prompt import Prompt
from moonlet.loading.progress import Progress

SEQUENCE_LENGTH = 512
_CHARACTERS_AT_ONCE = 2**14  # Large files are sampled in pieces of this size, and the rest is never tokenized.
_MAX_TEXT_BYTES = 2**28  # The files are decoded whole, which takes several times their size.


def read_text(paths: Sequence[Path]) -> str:
    """Returns the files' text, with a blank line between two files."""
    texts = []
    room = _MAX_TEXT_BYTES
    for path in paths:
        try:
            with path.open("rb") as file:
                data = file.read(room + 1)
        except OSError as error:
            raise LoadError(f"Cannot read the calibration text {path}: {error.strerror}.") from None
        room -= len(data)
        if room < 0:
            raise LoadError(
                f"With {path}, the calibration text is over {_MAX_TEXT_BYTES // 2**20} MiB. Give a sample of it, "
                "since about a megabyte is all that is used."
            )
        text = decoded(data)
        if text is None or "\0" in text:
            raise LoadError(f"{path} is not a text file; save it as UTF-8.")
        text = text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
        if not text.strip():
            raise LoadError(f"{path} holds no text.")
        texts.append(text)
    return "\n\n".join(texts)


def sequences_of(text: str, tokenizer: Tokenizer, num_tokens: int, length: int) -> list[list[int]]:
    """Cuts the text into sequences of `length`. If there are too many, those taken are spread evenly over it."""
    count = -(-num_tokens // length)
    opening = list(tokenizer.opening)
    room = length - len(opening)
    if len(text) >= count * _CHARACTERS_AT_ONCE:
        starts = (len(text) * number // count for number in range(count))
        pieces = (text[start : start + _CHARACTERS_AT_ONCE] for start in starts)
        return [opening + tokenizer.encode_text(piece)[:room] for piece in pieces]
    tokens = tokenizer.encode_text(text)
    stride = max(room, len(tokens) // count)
    return [opening + tokens[start : start + room] for start in range(0, len(tokens), stride)][:count]


def self_written(settings: EngineConfig, num_tokens: int, length: int, progress: Progress) -> list[list[int]]:
    """Has the model continue a prompt for each sequence, in plain int4.

    It is served as `moonlet serve` would, so its experts stay on disk if they do not fit. All sequences are submitted
    together, and so each expert that a step reads serves many of them.
    """
    count = -(-num_tokens // length)
    engine = Engine(
        settings.with_flags(quantization="int4", max_model_len=length, language_model_only=True, speech=False)
    )
    try:
        sequences = [prompt[: length - 1] for prompt in islice(cycle(_prompts(engine)), count)]
        requests = [
            engine.request(Prompt(list(prompt), []), _unbiased_sampling(length - len(prompt), seed))
            for seed, prompt in enumerate(sequences)
        ]
        outputs: queue.SimpleQueue[Output] = queue.SimpleQueue()
        unfinished = count
        with engine.replies(requests).running(outputs.put):
            while unfinished:
                output = outputs.get()
                if isinstance(output, MoonletError):
                    raise output
                index, events = output
                sequences[index] += [event.id for event in events if isinstance(event, Token)]
                unfinished -= sum(isinstance(event, Finish) for event in events)
                progress(sum(map(len, sequences)), count * length)
        return sequences
    finally:
        engine.close()


def _prompts(engine: Engine) -> list[list[int]]:
    """Plain openings alternate with chat requests, if the model takes those."""
    prompts = []
    for opening, request in zip(OPENINGS, REQUESTS, strict=True):
        prompts.append(engine.encode_plain(opening))
        if engine.prompter.template_source:
            prompts.append(list(engine.prompt(Conversation([Message("user", request)])).tokens))
    return prompts


def _unbiased_sampling(num_tokens: int, seed: int) -> SamplingParams:
    """A checkpoint's own defaults would narrow the text. After an end token, a model starts on something new."""
    return SamplingParams(
        max_tokens=num_tokens,
        temperature=1,
        top_k=0,
        top_p=1,
        min_p=0,
        repetition_penalty=1,
        ignore_eos=True,
        seed=seed,
    )
