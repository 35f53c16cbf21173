"""The prompts of `benchmarks.speculation`. The drafter's constants were fitted on none of them.

The texts to edit are Python's own, and are read from its standard library.
"""

import colorsys
import filecmp
import inspect
import itertools
from pydoc_data.topics import topics


def _edit(function: object, change: str) -> str:
    source = inspect.getsource(function)  # type: ignore[arg-type]
    return f"```python\n{source}```\n\n{change} Give the whole function."


def _quote(topic: str) -> str:
    text = " ".join(topics[topic].split()[:220])
    return f"Repeat the following text exactly, word for word.\n\n{text}"


EDITS = [
    _edit(filecmp.cmp, "Rename the function to `compare_files`."),
    _edit(colorsys.hsv_to_rgb, "Rename the function to `to_rgb`."),
    _quote("execmodel"),
    _quote("objects"),
]
SUMS_AND_CODE = [
    "A farmer has 17 crates of 24 apples, and sells 135. How many are left? Think step by step.",
    "Write a Python function that counts the vowels in a string.",
    "A train goes 180 km in 3 hours. How far does it go in 5 hours? Think step by step.",
    "Write a Python function that tells whether a number is prime.",
]
STORIES = [
    f"Write the opening of a story about {who} {where}."
    for who, where in itertools.product(
        ["a pilot", "two sisters", "an old dog", "a thief", "a robot", "a cook", "a king", "a bee"],
        ["at sea", "in Peru", "on Mars", "in a war", "in love", "in 1850", "at night", "in debt"],
    )
]
