import math
import pickle
from dataclasses import dataclass
from typing import Any

import numpy as np
import pytest
from numpy.typing import NDArray

from moonlet import EngineError, MoonletError, RequestError
from moonlet.ipc.codec import CodecError, decode, encode


@dataclass
class Sample:
    ids: range
    scores: dict[int, float]
    first: NDArray[Any]
    second: NDArray[Any] | None


@pytest.mark.parametrize(
    "values",
    [np.arange(6000, dtype=np.float32).reshape(20, 300).T, np.zeros((0, 3), np.int64), np.arange(9, dtype="u1")[::2]],
    ids=["transposed", "empty", "strided"],
)
def test_a_record_arrives_as_it_was_with_one_copy_of_each_array(values):
    data = encode(Sample(range(2**32, 2**32 + 2), {2**40: -math.inf}, values, values))
    got = decode(data, Sample)
    assert got.ids == range(2**32, 2**32 + 2)
    assert got.scores == {2**40: -math.inf}
    for each in got.first, got.second:
        np.testing.assert_array_equal(each, values, strict=True)
        assert each.flags.writeable and each.flags.aligned
    assert len(data) < values.nbytes + 200


def test_an_error_keeps_its_class_message_and_field():
    error = decode(encode(RequestError("is empty", "prompt")), MoonletError)
    assert (type(error), str(error), error.field) == (RequestError, "prompt: is empty", "prompt")
    assert type(decode(encode(RequestError("is empty")), EngineError)) is EngineError


@pytest.mark.parametrize("value", [object(), 2**64, "\ud800", np.array([None])])
def test_what_cannot_be_sent_is_a_clear_error(value):
    with pytest.raises(CodecError, match="cannot be sent"):
        encode(value)


@pytest.mark.parametrize(
    "data", [b"", pickle.dumps(np.ones(3)), encode("text"), encode(np.ones(100))[:-16]], ids=range(4)
)
def test_anything_but_the_expected_type_is_refused(data):
    with pytest.raises(CodecError, match="cannot be read"):
        decode(data, NDArray[Any])
