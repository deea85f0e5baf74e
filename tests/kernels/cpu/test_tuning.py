import json

import pytest
import torch

from fixtures.formats import FORMATS, random_matrix
from moonlet.kernels.cpu import tuning
from moonlet.kernels.cpu.backend import Native
from moonlet.kernels.cpu.library import VARIANTS, CpuTuning
from moonlet.kernels.formats import INT4, INT5, INT8, for_rounded_activations
from moonlet.kernels.matrix import Matrix

SIZES = [1, 2, 6, 7, 8, 10, 11, 12, 13, 16, 17, 23, 24, 39, 40, 55]  # both sides of where each larger tile starts


def variants_with_the_same_bits(ops):
    """Those that the processor has."""
    formats = INT4, INT8, *(FORMATS[name] for name in ("q8_0", "q4_k", "q6_k", "iq4_nl", "fp8_block"))
    matrices = [random_matrix(format.divisible(16, 96), 70, 96) for format in formats]
    matrices += [random_matrix(for_rounded_activations(format), 70, 320) for format in (INT4, INT5)]
    weights = [ops.pack([matrix], 1) for matrix in (*matrices, Matrix.of(torch.randn(70, 96).half()))]
    x, found = torch.randn(SIZES[-1], 320), []
    ops.tune(CpuTuning())
    wanted = [ops.linear(x[:, : weight.inputs], weight) for weight in weights]
    for variant in VARIANTS:
        if ops.tune(CpuTuning(16, 2, variant)):
            found.append(variant)
            for weight, whole in zip(weights, wanted, strict=True):
                for tokens in SIZES:
                    assert torch.equal(ops.linear(x[:tokens, : weight.inputs], weight), whole[:tokens])
    return found


def test_no_tuning_changes_a_bit(native):
    assert "small" in variants_with_the_same_bits(native(exact=False))


@pytest.fixture
def measured(monkeypatch):
    """The results of the measurements, which are kept short."""
    results, measure = [], tuning.measure
    monkeypatch.setattr(tuning, "STREAMED_BYTES", 2**20)
    monkeypatch.setattr(tuning, "measure", lambda ops: results.append(measure(ops)) or results[-1])
    return results


def test_only_the_first_start_on_a_machine_measures(native, measured, tmp_path):
    found = [tuning.tune(native(exact=False, threads=1), tmp_path / "new") for _ in range(2)]
    assert found == measured * 2
    tuning.tune(native(exact=False, threads=2), tmp_path / "new")
    assert len(measured) == 2


@pytest.mark.parametrize("text", ["", "[]", '{"older": [8, 4, "small"]}', '{"%s": [0, 4, "small"]}', '{"%s": 1}'])
def test_a_stale_or_damaged_result_is_measured_again(native, measured, tmp_path, text):
    tuning.tune(ops := native(exact=False, threads=1), tmp_path)
    [path] = tmp_path.iterdir()
    path.write_text(text.replace("%s", ops.packer.version))
    tuning.tune(ops, tmp_path)
    assert json.loads(path.read_text()) == {ops.packer.version: [*measured[1]]}


def test_a_folder_that_cannot_be_written_costs_only_the_measurement(native, measured, tmp_path):
    (tmp_path / "file").touch()
    assert [tuning.tune(native(exact=False, threads=1), tmp_path / "file")] == measured


@pytest.mark.parametrize(("seconds", "winner"), [([100, 98, 99], 0), ([100, 98, 90], 2)])
def test_the_usual_tuning_stays_unless_another_is_clearly_faster(native, monkeypatch, seconds, winner):
    candidates, clock, current = [CpuTuning(near) for near in (8, 16, 32)], [0], []
    monkeypatch.setattr(Native, "tune", lambda ops, each: current.append(candidates.index(each)))
    monkeypatch.setattr(tuning.time, "perf_counter", lambda: sum(clock))
    assert tuning._fastest(native(), candidates, lambda: clock.append(seconds[current[-1]])) == candidates[winner]


def test_tiles_that_give_other_bits_are_not_used(native, monkeypatch, caplog):
    applied, linear = [], Native.linear
    monkeypatch.setattr(Native, "tune", lambda ops, each: not applied.append(each))
    monkeypatch.setattr(Native, "linear", lambda *arguments: linear(*arguments) + (applied[-1] != CpuTuning()) * 1e-4)
    assert not tuning.adopt(native(exact=False), CpuTuning(variant="matrix"))
    assert applied[-1] == CpuTuning() and "The matrix tiles" in caplog.text
