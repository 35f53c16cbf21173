"""`Rollout` beside Tunix's own, in the Python that has Tunix."""

from benchmarks.harness import MODEL, ratio, run_peer, table


def rollouts() -> None:
    shape = {"prompts": 8, "length": 256, "samples": 8, "new": 64}
    run = run_peer("tunix_rollouts", "JAXKV_TUNIX_PYTHON", name=MODEL, **shape)
    if run is None:
        return
    ours, best = run["jaxkv"], min(run["tunix"].values())

    def row(work: str, ours: float, theirs: float) -> tuple[str, ...]:
        return work, f"{ours:.2f}", f"{theirs:.2f}", ratio(theirs, ours)

    rows = [
        *(row(f"Tunix in calls of {size}", ours, time) for size, time in run["tunix"].items()),
        row("Tunix at its best", ours, best),
        row("The same, and jaxkv's weight sync", ours + run["sync"], best),
        ("The weight sync alone", f"{run['sync']:.2f}", "-", "-"),
    ]
    title = "SmolLM2, {prompts} prompts of {length} tokens x {samples} samples of {new}"
    header = "Work", "jaxkv, s", "Tunix, s", "Ratio"
    table(title.format(**shape), header, rows, note=run["hardware"])


PARTS = (rollouts,)
