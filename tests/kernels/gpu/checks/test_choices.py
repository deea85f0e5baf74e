import pytest
import torch

from fixtures.formats import FORMATS, random_matrix
from fixtures.low_rank import check_low_rank
from moonlet import LoadError
from moonlet.kernels.gpu import matmul, packing, rotary
from moonlet.kernels.gpu.checks import verdicts
from moonlet.kernels.gpu.checks.choices import CHECKED_OPS
from moonlet.kernels.gpu.floor.backend import Floor
from moonlet.kernels.gpu.task import Constants
from moonlet.kernels.interface import EXACT, Routing
from moonlet.kernels.reference import Reference
from moonlet.kernels.selftest import self_test
from tests.kernels.gpu.common import FP8, HALF, backend, close, launched

MATRICES = {name: random_matrix(FORMATS[name], 32, 32) for name in ("nvfp4", "q8_0")}


@pytest.fixture(autouse=True)
def own_verdicts(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


def checking(precision=HALF, **overrides):
    ops = backend(precision)
    ops.start_checking(overrides)
    return ops


def uses_kernel(ops, tokens, name="q8_0"):
    """Checks a product, and tells whether Triton made it."""
    x = torch.randn(tokens, 32)
    weight = ops.pack([MATRICES[name]], 1)
    with ops.warm_up():
        ops.linear(x[:1], weight)
    tasks = launched(ops)
    close(ops.linear(x, weight), x @ MATRICES[name].float().T, HALF)
    return bool(tasks)


def break_nvfp4(monkeypatch):
    """The kernels then read its codes as plain integers."""
    layout_of = packing.layout_of

    def broken(card, format, *sizes):
        layout = layout_of(card, format, *sizes)
        return Constants(**dict(layout._values, LEVELS="integers")) if format == FORMATS["nvfp4"] else layout

    monkeypatch.setattr(packing, "layout_of", broken)


def test_every_op_agrees_with_the_floor_on_its_trials(caplog):
    """The self-test calls each op, and each kind of call gets its trials."""
    ops = checking(FP8, linear="torch")
    ops.choices.race.size_classes = [(3,)]
    assert [verdict for verdict in self_test(ops) if verdict.fault] == []
    report = "\n".join(ops.report().lines)
    assert not caplog.messages and "torch is wrong" not in report and "torch failed" not in report
    assert all(
        f"\n{op}: " in f"\n{report}" for op in CHECKED_OPS.keys() - {"low_rank"}
    ) and ops.report().ops_on_floor == ["linear"]
    assert "\npaged_attention: latent cache of 1x88, prompts" in report


@pytest.mark.parametrize("form", ["embedding", "weighted choices"])
def test_adapters_are_checked_too(form):
    ops = checking(EXACT)
    ops.choices.race.size_classes = [(3,)]
    check_low_rank(ops, form)
    assert ops.report().lines[1].endswith("triton  kernel passed")


def test_gathering_a_steps_rows_is_one_case_whatever_their_number_and_contents():
    ops = checking()
    for count in 2, 5:
        ops.embed(torch.full((count, 8), torch.nan), torch.zeros(1).int(), 1.0, torch.zeros(1, 8))
    assert len(ops.report().lines) == 3 and not ops.report().has_faults


def test_a_fault_in_one_formats_unpacking_moves_that_format_alone_in_every_op(monkeypatch, caplog):
    break_nvfp4(monkeypatch)
    ops = checking()
    assert not uses_kernel(ops, 1, "nvfp4") and uses_kernel(ops, 1, "q8_0")

    gate_up = random_matrix(FORMATS["nvfp4"], 64, 32)
    x = torch.randn(2, 32) / 6
    choice = Reference(EXACT).route(torch.randn(2, 1), Routing(1))

    def results(ops):
        table = ops.pack([MATRICES["nvfp4"]], 1)
        out = torch.zeros(2, 32)
        ops.embed(table, torch.tensor([3, 9]).int(), 1.0, out)
        ops.experts(x, ops.pack([gate_up], 1, gated=True), table, *choice, out)
        return out

    close(results(ops), results(Reference(EXACT)), HALF)
    assert [message.split(" for fp4/16 ")[0] for message in caplog.messages] == [
        f"The {op} kernel is wrong" for op in ("linear", "embed", "experts")
    ]
    assert ops.report().has_faults


@pytest.mark.parametrize("fault", ["spoils one row", "does not compile"])
def test_a_fault_in_one_tile_moves_its_class_of_sizes_alone(fault, monkeypatch):
    linear = matmul.linear

    def faulty(stream, x, weight, bias, activation, scale, out, *rest):
        if len(x) > 16 and fault == "does not compile":
            raise RuntimeError("no code")
        linear(stream, x, weight, bias, activation, scale, out, *rest)
        out[16:17] *= 1.1

    monkeypatch.setattr(matmul, "linear", faulty)
    ops = checking()
    assert [uses_kernel(ops, tokens) for tokens in (1, 16, 17, 99)] == [True, True, False, False]
    detail = (
        "WRONG (1 of 17 rows differ at 17 tokens)" if fault == "spoils one row" else "FAILED (RuntimeError: no code)"
    )
    assert ops.report().lines == [
        "linear: int8/32 32x32",
        "  1 to 16 tokens    triton  kernel passed",
        f"  from 17 tokens    torch   kernel {detail}",
    ]


def test_a_kernel_gives_way_where_the_floor_is_clearly_faster(caplog):
    ops = checking()
    seconds = iter([1.0, 0.95, 1.0, 0.5])  # the kernel's and then the floor's, for each class
    ops.choices.race.clock = lambda work: next(seconds)
    assert uses_kernel(ops, 16) and not uses_kernel(ops, 17)
    assert not caplog.messages and not ops.report().has_faults


def test_machines_follow_the_first_ones_race_but_never_into_a_fault(tmp_path, monkeypatch):
    store = torch.distributed.HashStore()

    def choices_of(machine, *seconds):
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / machine))
        ops = checking()
        ops.choose_alike(store)
        times = iter(seconds)
        ops.choices.race.clock = lambda work: next(times)
        return [uses_kernel(ops, tokens, "nvfp4") for tokens in (16, 17)]

    assert choices_of("first", 1, 2, 2, 1) == [True, False]
    assert choices_of("second", 2, 1, 1, 2) == [True, False]
    with monkeypatch.context() as patch:
        patch.setattr(Floor, "linear", lambda *args, **kwargs: 1 / 0)
        assert choices_of("with a broken floor") == [True, True]
    break_nvfp4(monkeypatch)
    assert choices_of("with a broken kernel") == [False, False]


@pytest.mark.parametrize("fault", [lambda *args, **kwargs: torch.zeros(1), lambda *args, **kwargs: 1 / 0])
def test_a_kernel_that_the_reference_bears_out_is_kept_when_the_floor_is_at_fault(fault, monkeypatch):
    monkeypatch.setattr(Floor, "linear", lambda *args, **kwargs: fault())
    ops = checking()
    ops.choices.race.clock = lambda work: 1 / 0
    with ops.warm_up():
        ops.linear(torch.randn(1, 32), ops.pack([MATRICES["q8_0"]], 1))
    assert uses_kernel(ops, 3) and "torch" in ops.report().lines[1].partition("passed")[2]


def test_a_start_ends_with_the_cause_when_neither_works(monkeypatch):
    break_nvfp4(monkeypatch)
    monkeypatch.setattr(Floor, "linear", lambda *args, **kwargs: 1 / 0)
    with pytest.raises(LoadError, match=r"Nothing fast can run linear \(fp4/16 32x32\).*ZeroDivisionError"):
        uses_kernel(checking(), 1, "nvfp4")


def test_a_kernel_that_breaks_the_card_ends_one_start_and_is_replaced_at_the_next(monkeypatch):
    monkeypatch.setattr(matmul, "linear", lambda stream, *args: stream.warming_up or 1 / 0)
    ops = checking()
    ops.choices.race.device_fault = lambda: "an illegal memory access"
    with pytest.raises(LoadError, match=r"illegal memory access.*Start again"):
        uses_kernel(ops, 1)
    monkeypatch.setattr(matmul, "linear", lambda *args: None)
    assert not uses_kernel(checking(), 99)


def test_a_kernel_that_passed_and_later_fails_to_compile_is_replaced_from_then_on(monkeypatch, caplog):
    ops = checking()
    assert uses_kernel(ops, 1)
    monkeypatch.setattr(matmul, "linear", lambda stream, *args: stream.warming_up or 1 / 0)
    assert not uses_kernel(ops, 2) and "The linear kernel failed" in caplog.text


def test_verdicts_are_kept_until_the_card_or_a_version_changes_or_their_file_is_spoiled(monkeypatch, tmp_path):
    def runs_trials(ops):
        tasks = launched(ops)
        with ops.warm_up():
            ops.rope(torch.randn(1, 1, 8), torch.randn(1, 8), adjacent=True)
        return bool(tasks)

    assert runs_trials(checking()) and not runs_trials(checking())
    [path] = tmp_path.rglob("*.json")
    path.write_text(path.read_text()[:-5])
    assert runs_trials(checking()) and not runs_trials(checking())
    other_card = backend(HALF, processors=3)
    other_card.start_checking({})
    assert runs_trials(other_card)
    monkeypatch.setattr(verdicts.triton, "__version__", "9.9")
    assert runs_trials(checking())


@pytest.mark.parametrize("error", [OSError("disk full"), torch.OutOfMemoryError()])
def test_a_cause_that_may_pass_is_not_kept(error, monkeypatch, tmp_path):
    def fails(*args):
        raise error

    monkeypatch.setattr(rotary, "rope", lambda stream, *args: stream.warming_up or fails())
    ops = checking()
    with ops.warm_up():
        ops.rope(torch.randn(1, 1, 8), torch.randn(1, 8), adjacent=True)
    assert len(ops.report().lines) == 3 and not list(tmp_path.rglob("*.json"))


def test_a_cache_folder_that_cannot_be_made_does_no_harm(monkeypatch, tmp_path):
    (tmp_path / "moonlet").touch()
    assert uses_kernel(checking(), 1)


def test_an_override_settles_one_op_without_a_trial(monkeypatch):
    monkeypatch.setattr("moonlet.kernels.gpu.checks.race.Race.run", lambda *args: 1 / 0)
    assert not uses_kernel(checking(linear="torch"), 1) and uses_kernel(checking(linear="triton"), 1)
    with pytest.raises(LoadError, match=r"names 'matmul', and the ops are .*linear"):
        checking(matmul="torch")
