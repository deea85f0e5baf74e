import pytest

from moonlet import LLM
from moonlet.entrypoints.cli.main import main


@pytest.fixture
def listed(hub, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))

    def run():
        assert main(["list", "--download-dir", str(hub.cache)]) == 0
        return [line.split() for line in capsys.readouterr().out.splitlines()]

    return run


def test_an_empty_disk(listed):
    assert listed() == [["No", "model", "is", "on", "this", "disk", "yet."]]


def test_downloads_and_packed_weights(listed, hub, granite, tmp_path):
    hub.publish("someone/model", granite)
    LLM("someone/model", quantization="int8").close()
    [store] = tmp_path.glob("moonlet/*")
    LLM(granite, quantization="int8").close()
    files, packed = (
        f"{sum(path.stat().st_size for path in paths) / 1e6:.1f}" for paths in (granite.iterdir(), [store])
    )
    assert listed()[1:] == [[str(granite), "-", packed, "MB"], ["someone/model", files, "MB", packed, "MB"]]
