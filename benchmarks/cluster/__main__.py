"""Drive a cluster-sized step against a stand-in server, and project how long 64 GPUs would wait.

The full size takes many minutes of CPU time, and several GB. `--tasks 16` is a quick look, at which
the aims are not judged. Exits with 1 on an error or, at the full size, on a missed aim.
"""

import argparse
import dataclasses
import functools
import sys
from collections.abc import Callable

from benchmarks.cluster import projection, step
from benchmarks.cluster.projection import ASYNCHRONOUS_LEARNERS, FASTEST_LEARNERS, GPUS, Projection
from benchmarks.cluster.step import Costs, Size

MOST_MS_A_REQUEST, MOST_BYTES_RATIO, MOST_WAITING = 1.0, 1.2, 0.05


def show_requests(costs: Costs, size: Size) -> bool:
    """Print what the server saw, and return whether every request was made once and answered."""
    row, episodes = costs.row, size.tasks * size.episodes
    requests, failed = costs.served["requests"], row["errors"] + row["crashes"] + row["truncated"]
    print(f"{row['episodes']:,} episodes, {requests:,} requests, {failed} episodes failed")
    print(f"  {costs.peak_in_flight:,} requests in flight on one server at the peak")
    print(f"  {row['sampled_tokens']:,} sampled tokens")
    return not failed and requests == episodes * size.turns and costs.peak_in_flight >= episodes


def show_own_process(costs: Costs) -> bool:
    phases = dict(costs.cpu_seconds)
    update = costs.updates[GPUS]
    phases["layout, dividing, loss and metrics"] = update.serial_cpu_seconds
    phases["packing its own share"] = update.rank_cpu_seconds
    print("CPU time of the run's own process, measured:")
    _show_seconds(phases)
    requests = costs.served["requests"]
    each = 1000 * sum(phases.values()) / requests
    print(f"  {each:.2f} ms for each request; the aim is under {MOST_MS_A_REQUEST:g}")
    print(f"  The workers took {1000 * costs.workers_cpu_seconds / requests:.2f} ms for each.")
    return each < MOST_MS_A_REQUEST


def show_shares(costs: Costs) -> bool:
    update = costs.updates[GPUS]
    busy = [rank for rank in update.ranks if rank.tokens]
    ratio = max(rank.bytes_ratio for rank in busy)
    print(f"{sum(rank.tokens for rank in busy):,} tokens on {len(busy)} ranks, measured:")
    print(f"  {max(rank.sent_bytes for rank in busy):,} bytes to a rank at most")
    print(
        f"  {ratio:.3f} times its tokens and their numbers; the aim is {MOST_BYTES_RATIO} at most"
    )
    print(f"  {update.repeated_tokens:.3f} times the batch's distinct tokens on all ranks together")
    return ratio <= MOST_BYTES_RATIO


def show_projection(project: Callable[..., Projection], costs: Costs, size: Size) -> bool:
    projected = project(costs, size)
    print(f"A projection, {projected.name}:")
    _show_seconds({"the GPUs' own work": projected.gpu_seconds} | projected.waits)
    share = projected.waiting_share
    print(f"  {share:.1%} of the step waits on forkgym; the aim is under {MOST_WAITING:.0%}")
    without, doubled = (project(costs, size, assumed).waiting_share for assumed in (0, 2))
    print(f"  {without:.1%} without the assumed waits, and {doubled:.1%} with twice as much")
    return share < MOST_WAITING


def _show_seconds(parts):
    for name, seconds in parts.items():
        print(f"  {seconds:7.2f} s  {name}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    for field in dataclasses.fields(Size):
        parser.add_argument(f"--{field.name}", type=int, default=field.default)
    parser.add_argument("--parallel", choices=["fsdp", "ddp"], default="fsdp")
    options = vars(parser.parse_args())
    sharded = options.pop("parallel") == "fsdp"
    size = Size(**options)
    costs = step.measure(size, [GPUS, ASYNCHRONOUS_LEARNERS, FASTEST_LEARNERS], sharded=sharded)

    is_right = show_requests(costs, size)
    aims = [
        show_own_process(costs),
        show_shares(costs),
        show_projection(projection.synchronous, costs, size),
        show_projection(projection.asynchronous, costs, size),
    ]
    print("The aim is for the divisions that --gpus chooses. This one has a shorter step:")
    show_projection(
        functools.partial(projection.asynchronous, learners=FASTEST_LEARNERS), costs, size
    )
    if size != Size(workers=size.workers):
        print("The aims are for the full size.")
        return int(not is_right)
    return int(not (is_right and all(aims)))


if __name__ == "__main__":
    sys.exit(main())
