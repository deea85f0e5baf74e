"""The commands, with the flags and options of those that have only a few. Nothing here is slow to import."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from moonlet.config.engine import OPTIONS
from moonlet.config.flag import Flag
from moonlet.config.flag_values import count
from moonlet.config.flags import FLAGS, SERVE_FLAGS
from moonlet.config.foreign_flags import foreign_flags
from moonlet.entrypoints.api.options import ServerOptions
from moonlet.entrypoints.cli.bench_flags import BENCH_FLAGS, BenchOptions
from moonlet.entrypoints.cli.plan_flags import PLAN_FLAGS, PlanOptions
from moonlet.entrypoints.cli.quantize_flags import QUANTIZE_FLAGS, QuantizeOptions


@dataclass(frozen=True, kw_only=True)
class ChatCommandOptions:
    inputs: Sequence[str] = ()
    url: str | None = None
    api_key: str | None = None
    system: str | None = None
    max_tokens: int | None = None
    temperature: float | None = None
    thinking: bool | None = None
    speak: str | None = None
    voice: str | None = None
    overwrite: bool = False


@dataclass(frozen=True, kw_only=True)
class DoctorOptions:
    """It has none of its own, and takes the engine's with a model."""


@dataclass(frozen=True, kw_only=True)
class DiskOptions:
    download_dir: str | None = None
    weight_cache_dir: str | None = None


@dataclass(frozen=True, kw_only=True)
class RemoveOptions(DiskOptions):
    model: str | None = None
    yes: bool = False


@dataclass(frozen=True, kw_only=True)
class PullOptions:
    """It has only the flags of a model."""


@dataclass(frozen=True, kw_only=True)
class PsOptions:
    url: str = "http://127.0.0.1:8000"
    api_key: str | None = None


@dataclass(frozen=True, kw_only=True)
class BatchOptions(ServerOptions):
    input_file: str | None = None
    output_file: str | None = None
    output_tmp_dir: str | None = None
    overwrite: bool = False
    response_store_bytes: int = 0  # no line can know the id of another line's response


_API_SERVER_COUNT = Flag(
    "--api-server-count -asc", str, "Only `moonlet serve` has API processes.", "noticed", harmless=("1",)
)


@dataclass(frozen=True, kw_only=True)
class Subcommand:
    """A command is carried out by the function `run` in the module of its name."""

    name: str
    summary: str
    arguments: str = ""  # as the usage line shows them
    positional: str | None = None  # the field that the first argument sets
    options: type
    flags: Mapping[str, Sequence[Flag]]
    takes_model: bool = False  # it loads or plans a model, and so takes the engine's flags
    serves: bool = False  # its options are a server's

    @property
    def borrowed_flags(self) -> list[Flag]:
        """The flags of `serve` that it also takes."""
        if not self.takes_model or self.flags is FLAGS:
            return []
        of_the_engine = [flag for flag in SERVE_FLAGS if flag.field in OPTIONS or flag.treatment != "honoured"]
        return [*of_the_engine, _API_SERVER_COUNT]

    @property
    def all_flags(self) -> list[Flag]:
        own = [flag for group in self.flags.values() for flag in group]
        return own + self.borrowed_flags


_CHAT = [
    Flag(
        "--url",
        str,
        "Talk to the server at this address instead of loading a model. `--model` then chooses among its models.",
    ),
    Flag("--api-key", str, "The key of the server at `--url`. `OPENAI_API_KEY` does the same."),
    Flag("--system --system-prompt", str, "Start the conversation with this system message."),
    Flag("--max-tokens", count, "The most tokens in a reply."),
    Flag(
        "--temperature",
        float,
        "The sampling temperature. With 0, the likeliest token is always taken. The default is the checkpoint's.",
    ),
    Flag("--thinking", None, "Switch the model's reasoning on, or with `--no-thinking` off."),
    Flag(
        "--speak",
        str,
        "Save the spoken answer to this .wav, .mp3, .flac or .opus file. Later answers go to numbered files.",
    ),
    Flag("--voice", str, "The voice in which `--speak` speaks."),
    Flag("--overwrite", None, "Let `--speak` replace a file that exists."),
]
_SERVER_FIELDS_OF_A_BATCH = ("served_model_name", "request_memory_bytes", "max_body_bytes", "max_json_depth", "max_n")
_BATCH = [
    Flag(
        "--input-file -i",
        str,
        "The requests, as an OpenAI batch file. This is a path, a URL, or `-` for standard input.",
    ),
    Flag(
        "--output-file -o",
        str,
        "Where the results go: a path, a URL to PUT them to, or `-` for standard output. A file with earlier results "
        "of the same job is continued.",
    ),
    Flag("--output-tmp-dir", str, "The folder in which results wait to be sent to a URL. The default is `TMPDIR`."),
    Flag(
        "--overwrite",
        None,
        "Start again, whatever the output file holds. It is replaced once a request has been answered.",
    ),
    *(flag for flag in SERVE_FLAGS if flag.field in _SERVER_FIELDS_OF_A_BATCH),
    *foreign_flags("run-batch", "noticed"),
]
_DISK = [
    Flag("--download-dir", str, "The folder with the downloads, if it is not the Hugging Face cache."),
    Flag("--weight-cache-dir", str, "The folder with the repacked weights, if it is not `~/.cache/moonlet`."),
]
_REMOVE = [*_DISK, Flag("--yes -y", None, "Remove the model without asking first.")]
_PS = [
    Flag("--url", str, "The server's address. It may also be the first argument."),
    Flag("--api-key", str, "The server's key. `OPENAI_API_KEY` does the same."),
]

_COMMANDS = [
    Subcommand(
        name="serve",
        summary="Start an OpenAI-compatible server and a playground",
        arguments="[MODEL...]",
        positional="model",
        options=ServerOptions,
        flags=FLAGS,
        takes_model=True,
        serves=True,
    ),
    Subcommand(
        name="chat",
        summary="Talk to a model in the terminal",
        arguments="MODEL [PROMPT] [FILE...]",
        options=ChatCommandOptions,
        flags={"moonlet chat": _CHAT},
        takes_model=True,
    ),
    Subcommand(
        name="run-batch",
        summary="Answer a file of requests",
        arguments="MODEL -i IN -o OUT",
        positional="model",
        options=BatchOptions,
        flags={"moonlet run-batch": _BATCH},
        takes_model=True,
        serves=True,
    ),
    Subcommand(
        name="plan",
        summary="See what fits, before any download",
        arguments="MODEL",
        positional="model",
        options=PlanOptions,
        flags={"moonlet plan": PLAN_FLAGS},
        takes_model=True,
    ),
    Subcommand(
        name="pull",
        summary="Download a model",
        arguments="MODEL",
        positional="model",
        options=PullOptions,
        flags={},
        takes_model=True,
    ),
    Subcommand(
        name="quantize",
        summary="Make a calibrated int4 copy of a model",
        arguments="MODEL [-o FOLDER] [--text FILE...]",
        positional="model",
        options=QuantizeOptions,
        flags={"moonlet quantize": QUANTIZE_FLAGS},
        takes_model=True,
    ),
    Subcommand(
        name="ps",
        summary="Show the models that a server has loaded",
        arguments="[URL]",
        positional="url",
        options=PsOptions,
        flags={"moonlet ps": _PS},
    ),
    Subcommand(name="list", summary="Show the models on this disk", options=DiskOptions, flags={"moonlet list": _DISK}),
    Subcommand(
        name="remove",
        summary="Delete a model from this disk",
        arguments="MODEL",
        positional="model",
        options=RemoveOptions,
        flags={"moonlet remove": _REMOVE},
    ),
    Subcommand(
        name="bench",
        summary="Measure any OpenAI-compatible server",
        arguments="[serve] [URL]",
        positional="url",
        options=BenchOptions,
        flags={"moonlet bench": BENCH_FLAGS},
    ),
    Subcommand(
        name="doctor",
        summary="Test this installation, and describe it for a bug report",
        arguments="[MODEL]",
        positional="model",
        options=DoctorOptions,
        flags={},
        takes_model=True,
    ),
]
COMMANDS = {command.name: command for command in _COMMANDS}
