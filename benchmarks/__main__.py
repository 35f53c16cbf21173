"""Runs the benchmarks on the default device: `python -m benchmarks [NAME[.PART] ...]`."""

import sys

from benchmarks import (
    admissions,
    attachments,
    attention,
    bookkeeping,
    compaction,
    engine,
    evaluation,
    files,
    generation,
    gpu_decode,
    gpu_kernel,
    gpu_models,
    gpu_program,
    host_tier,
    hybrid,
    quantization,
    quantized_weights,
    recurrent,
    replay,
    scheduler,
    speculation,
    throughput,
    training,
    tunix_rollouts,
    weights,
    windows,
)

PARTS = {
    f"{module.__name__.removeprefix('benchmarks.')}.{part.__name__}": part
    for module in (
        bookkeeping,
        attention,
        windows,
        quantization,
        quantized_weights,
        throughput,
        speculation,
        weights,
        generation,
        scheduler,
        admissions,
        files,
        engine,
        attachments,
        evaluation,
        training,
        tunix_rollouts,
        replay,
        recurrent,
        host_tier,
        compaction,
        hybrid,
        gpu_program,
        gpu_models,
        gpu_kernel,
        gpu_decode,
    )
    for part in module.PARTS
}


def main(wanted: list[str]) -> None:
    chosen = {
        word: [name for name in PARTS if word in (name, name.split(".")[0])] for word in wanted
    }
    if unknown := [word for word, names in chosen.items() if not names]:
        sys.exit(
            f"expected any of {', '.join(PARTS)}, or what comes before a dot, got {unknown[0]}"
        )
    for name in [name for names in chosen.values() for name in names] or PARTS:
        PARTS[name]()


main(sys.argv[1:])
