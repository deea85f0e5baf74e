"""Time and peak memory of handling an input at its usual size and at ten times that, on a Qwen3-Omni miniature.

The miniature's arithmetic is negligible, which leaves what the server does around the model.
"""

import json
import tempfile
import time
import tracemalloc
from pathlib import Path

from fixtures import qwen
from fixtures.samples import media_part, picture, sound_file, tone, user, video_file
from moonlet import LLM
from moonlet.inputs.chat.conversation import Conversation
from moonlet.inputs.chat.messages import read_messages
from moonlet.inputs.chat.parser import Parser


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        model = qwen.omni(Path(folder))
        config = json.loads((model / "config.json").read_text())
        config["thinker_config"]["text_config"]["max_position_embeddings"] = 65536
        (model / "config.json").write_text(json.dumps(config))
        engine = LLM(model, mm_processor_cache_gb=0)._engine

    def prompting(messages):
        return lambda: engine.prompt(Conversation(read_messages(messages)))

    def video(seconds):
        return prompting(
            user(
                media_part(
                    "video", video_file([picture(320, 240)] * (seconds * 10), 10, None, "mp4", "h264", "yuv420p")
                )
            )
        )

    def audio(seconds):
        return prompting(user(media_part("audio", sound_file(tone(seconds)))))

    def history(turns):
        return prompting(
            [{"role": ("user", "assistant")[n % 2], "content": "a name is bound " * 10} for n in range(turns)]
        )

    def argument(size):
        tokens = engine.tokenizer.encode(
            '<tool_call>{"name": "write", "arguments": {"text": "' + "a line\\n" * (size // 8)
        )
        return lambda: sum(map(len, map(Parser(engine.prompter.markers, engine.tokenizer).feed, tokens)))

    for make, usual, unit in (video, 30, "s"), (audio, 60, "s"), (argument, 10_000, "bytes"), (history, 50, "turns"):
        for size in usual, 10 * usual:
            work = make(size)
            start = time.perf_counter()
            work()
            seconds = time.perf_counter() - start
            tracemalloc.start()
            work()
            peak = tracemalloc.get_traced_memory()[1] / 2**20
            print(f"{make.__name__:9}{size:7} {unit:6}{seconds:7.3f} s {peak:7.1f} MiB")
            tracemalloc.stop()


if __name__ == "__main__":
    main()
