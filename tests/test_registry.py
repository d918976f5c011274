import math

import pytest

import distdispatch as dd


def test_a_registry_is_an_ordered_mapping_with_weights():
    registry = dd.Registry()
    registry.add("b", abs, weight=2)

    @registry.register
    def a(x):
        return x

    @registry.register(name="c", weight=0)
    def other(x):
        return x

    assert list(registry.items()) == [("b", abs), ("a", a), ("c", other)]
    assert registry.weights == {"b": 2.0, "a": 1.0, "c": 0.0}


@pytest.mark.parametrize("weight", [-1, math.nan, math.inf, "2", None])
def test_a_bad_weight_names_its_entry_and_registers_nothing(weight):
    registry = dd.Registry()
    with pytest.raises((TypeError, ValueError), match=r"'critic' has weight"):
        registry.add("critic", abs, weight=weight)
    assert not registry


def test_duplicates_and_things_that_cannot_be_called_are_refused():
    registry = dd.Registry()
    registry.add("a", abs)
    with pytest.raises(ValueError, match="'a' is already registered"):
        registry.add("a", min)
    with pytest.raises(TypeError, match="'b' is a list, which is not callable"):
        registry.add("b", [])
    assert dict(registry) == {"a": abs}


@pytest.mark.parametrize(("weights", "cause"), [({}, "empty"), ({"a": 0, "b": 0}, "weight 0")])
def test_there_must_be_something_to_pick(weights, cause):
    with pytest.raises(ValueError, match=cause):
        dd.plan(weights, 1)
