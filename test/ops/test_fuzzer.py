"""The fuzzer notices a library that refuses everything."""

from collections import Counter

from fuzz.outcomes import mostly_refused


def test_a_function_that_hardly_answers_is_named():
    outcomes = Counter({("reshape", False): 500, ("matmul", False): 500, ("rare", False): 3})
    outcomes.update({("reshape", True): 2, ("matmul", True): 200})
    assert mostly_refused(outcomes) == ["reshape"]
