"""The peer's end of `benchmarks.harness.served_peer`."""

import contextlib
import functools
import json
import sys


def serve(load, prepare) -> None:
    """Answers each line of the standard input with a line of JSON, until the input ends.

    A line is `{"work": {...}, "run": true}`. `prepare(model, **work)` compiles and warms a work
    once, and returns a function that runs it and gives its seconds. With `"run": false` the work is
    only prepared.
    """
    answers = sys.stdout
    with contextlib.redirect_stdout(sys.stderr):
        prepared = functools.cache(functools.partial(prepare, load(sys.argv[1])))
        for request in map(json.loads, sys.stdin):
            run = prepared(**request["work"])
            print(json.dumps(run() if request["run"] else None), file=answers, flush=True)
