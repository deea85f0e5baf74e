import asyncio
from functools import partial

import pytest

from fixtures.adapters import adapted, base_model
from moonlet import LLM, RequestError
from moonlet.entrypoints.api.model_changes import change_model
from moonlet.entrypoints.api.options import ServerOptions
from moonlet.entrypoints.api.service import Service


def test_a_model_is_pinned_only_while_it_differs_from_a_new_load(llama, tmp_path):
    def pinned_after(change, *arguments):
        asyncio.run(change_model(service, partial(change, *arguments)))
        return service.residency.pinned

    adapted(base_model(llama), tmp_path, target_modules=["q_proj"])
    with LLM(llama, lora_modules=[f"first={tmp_path}"]) as llm:
        service = Service(llm._engine, ServerOptions())
        adapters = llm._engine.adapters
        control = llm._engine.control
        with pytest.raises(RequestError, match="no folder"):
            pinned_after(adapters.load, "second", str(tmp_path / "missing"))
        assert not service.residency.pinned
        assert pinned_after(control.pause)
        assert not pinned_after(control.resume)
        assert pinned_after(adapters.load, "second", str(tmp_path))
        assert not pinned_after(adapters.unload, "second")
        assert pinned_after(adapters.unload, "first")
