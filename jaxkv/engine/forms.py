"""Keeping apart the calls whose attachments no one step can hold, such as inputs of two shapes."""

from collections.abc import Callable, Iterable, Sequence

from jaxkv.cache.attachments import PLAIN
from jaxkv.engine.handle import Handle
from jaxkv.engine.lane import VECTORS_PER_CHUNK, Job, Lane
from jaxkv.scheduler.shapes import power_of_four


class Forms:
    """Lets the most urgent handle run, with all that can join it. The others' jobs are set aside.

    Attributes:
      form: That of the handles that may run.
      vectors: How many vectors a queue should have room for, to keep its rows busy with those.
    """

    def __init__(self) -> None:
        self.form, self.vectors = PLAIN, 0
        self._aside: list[Job] = []

    def arrange(
        self,
        handles: Iterable[Handle],
        lanes: Sequence[Lane],
        rows: int,
        choose_lane: Callable[[Handle, int], int],
    ) -> None:
        active = [handle for handle in handles if not handle.is_paused]
        if not self._aside and all(handle.form == PLAIN for handle in active):
            self.form, self.vectors = PLAIN, 0
            return
        joined = self._join(active)
        most = max((handle.most_vectors for handle in joined), default=0)
        total = sum(handle.most_vectors * handle.unfinished for handle in joined)
        self.vectors = most and max(power_of_four(min(total, rows * most)), VECTORS_PER_CHUNK)

        aside, self._aside = self._aside, []
        for job in aside:
            if job.handle in joined:
                lanes[choose_lane(job.handle, job.sample.request)].add([job])
            elif not job.handle.is_over:
                self._aside.append(job)
        if len(joined) < len(active):
            for lane in lanes:
                self._aside += lane.take_out(lambda job: job.handle not in joined)

    def _join(self, handles: list[Handle]) -> set[Handle]:
        ranked, joined = sorted(handles, key=lambda handle: handle.priority), set()
        self.form = ranked[0].form if ranked else PLAIN
        for handle in ranked:
            if (form := self.form.join(handle.form)) is not None:
                self.form = form
                joined.add(handle)
        return joined
