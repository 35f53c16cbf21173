"""Ways to steer and look into the thread of an `LLM`."""

import contextlib
import threading

import jaxkv
from jaxkv.engine.runner import Runner


@contextlib.contextmanager
def held(llm):
    """No turn is taken within the block, so the requests that it submits arrive together."""
    has_stopped, may_go_on = threading.Event(), threading.Event()

    def hold(_):
        has_stopped.set()
        may_go_on.wait()

    holder = threading.Thread(target=llm._served.engine.call, args=("hold", hold))
    holder.start()
    has_stopped.wait()
    try:
        yield
    finally:
        may_go_on.set()
        holder.join()


def after_turns(monkeypatch, turns, action):
    """Has the engine's thread call `action` once, after so many more turns of one step each."""
    turn, counter = Runner.turn, iter(range(turns, -1, -1))

    def counted(runner, steps):
        if (left := next(counter, None)) == 0:
            action()
        turn(runner, 1 if left else steps)

    monkeypatch.setattr(Runner, "turn", counted)


def caches_of(llm):
    engine, count = llm._served.engine, llm._served.engine.worker.replicas.count
    return [engine.call("cache", lambda w, n=n: w.read_cache(n)) for n in range(count)]


def assert_holds_nothing(llm):
    for cache in caches_of(llm):
        jaxkv.check(cache)
        assert jaxkv.stats(cache).used_blocks == 0
    runner = llm._served.engine.worker.runner
    assert not runner.handles and not any(lane.load for lane in runner.lanes)
