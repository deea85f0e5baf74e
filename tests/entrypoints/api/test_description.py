import asyncio

import pytest

from moonlet.config.engine import EngineConfig
from moonlet.entrypoints.api.description import ModelDescription


@pytest.mark.parametrize(
    ("flags", "voices"),
    [
        ({}, ["ethan", "chelsie"]),
        ({"load_format": "dummy", "tensor_parallel_size": 2}, ["ethan", "chelsie"]),
        ({"speech": False}, []),
    ],
)
def test_the_voices_of_a_model_that_is_not_loaded_are_known(omni, flags, voices):
    description = ModelDescription(EngineConfig.from_flags(model=str(omni), **flags))
    assert asyncio.run(description.abilities()).capabilities["voices"] == voices
