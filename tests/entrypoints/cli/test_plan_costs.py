import re
from pathlib import Path

import pytest

from fixtures.dimensions import KIMI_K2, KIMI_VL, QWEN3_OMNI, written
from moonlet.entrypoints.cli.main import main
from moonlet.entrypoints.cli.plan_flags import devices


def gigabytes(output, start):
    [line] = [line for line in output.splitlines() if line.startswith(start)]
    return [float(number) / {"G": 1, "M": 1000}[unit] for number, unit in re.findall(r"([\d.]+) ([GM])B", line)]


@pytest.mark.parametrize("hardware", ["--devices RTX4090", "--memory 16GB"])
def test_all_memory_and_disk_are_accounted_for(hardware, tmp_path, capsys):
    assert main(["plan", written(QWEN3_OMNI, tmp_path), *hardware.split()]) == 0
    output = capsys.readouterr().out
    total, *parts = gigabytes(output, "Of ")
    assert sum(parts) == pytest.approx(total, abs=0.3)
    download, repacked, disk = gigabytes(output, "It downloads")
    assert download == pytest.approx(70.5, rel=0.02)  # the size of the published files
    assert disk == pytest.approx(download + repacked, abs=0.2)
    assert "OWNER/NAME:Q4_K_M" in output and "a ceiling of" in output


@pytest.mark.parametrize(("name", "config"), [("Kimi-VL", KIMI_VL), ("Qwen3-Omni", QWEN3_OMNI), ("Kimi-K2.5", KIMI_K2)])
def test_the_readmes_table_is_what_the_plan_gives(name, config, tmp_path, capsys):
    readme = (Path(__file__).parents[3] / "README.md").read_text()
    hardware, download, flags = re.search(rf"`(.+)` \| (\d+) GB \| `moonlet serve \w+/{name}\S* (.+)`", readme).groups()
    assert main(["plan", written(config, tmp_path), *hardware.split()]) == 0
    output = capsys.readouterr().out
    assert output.endswith(f"{tmp_path} {flags}\n")
    assert gigabytes(output, "It downloads")[0] == pytest.approx(int(download), abs=0.6)


def test_nothing_is_downloaded_for_a_folder(llama, capsys):
    assert main(["plan", str(llama), "--memory", "8GB"]) == 0
    assert "It downloads nothing." in capsys.readouterr().out


@pytest.mark.parametrize(
    ("text", "number", "name"),
    [
        ("rtx 4090", 1, "RTX4090"),
        ("2x4090", 2, "RTX4090"),
        ("A100 40G", 1, "A100-40GB"),
        ("2xL40S", 2, "L40S"),
        ("8xA100", 8, "A100"),
        ("NVIDIA A100-SXM4-40GB", 1, "A100-40GB"),
        ("NVIDIA GeForce RTX 5090", 1, "RTX5090"),
    ],
)
def test_cards_are_known_by_name(text, number, name):
    assert (devices(text).number, devices(text).model.name) == (number, name)


def test_a_card_is_not_taken_for_another_of_its_name():
    assert devices("H100-94GB").memory == 94e9
    with pytest.raises(ValueError, match="must be a size"):
        devices("RTX 4090 Laptop GPU")
