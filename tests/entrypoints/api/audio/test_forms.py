import pytest

from moonlet.common.errors import RequestError
from moonlet.entrypoints.api.audio.forms import nested_fields


def test_brackets_and_repeated_names_become_lists_and_objects():
    items = [("a", "1"), ("b[]", "2"), ("c[]", "3"), ("c[]", "4"), ("d", "5"), ("d", "6")]
    items += [("e[f]", "7"), ("e[g][]", "8")]
    assert nested_fields(items) == {"a": "1", "b": ["2"], "c": ["3", "4"], "d": ["5", "6"], "e": {"f": "7", "g": ["8"]}}


@pytest.mark.parametrize("names", [["a", "a[b]"], ["a[][b]"], ["a["], ["a" + "[b]" * 1000]])
def test_names_that_describe_no_value_are_refused(names):
    with pytest.raises(RequestError) as caught:
        nested_fields([(name, "1") for name in names])
    assert caught.value.field.startswith("a")
