"""Time and memory, each side in a process of its own. Loading this does not import JAX, so peers stay free of it."""

import contextlib
import multiprocessing
import resource
import statistics
import sys
import time
from collections.abc import Callable, Generator, Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

Row = dict[str, Any]


def timed(call: Callable[[], Any]) -> tuple[float, Any]:
    start = time.perf_counter()
    result = call()
    return time.perf_counter() - start, result


def median_time(call: Callable[[], Any], reset: Callable[[], Any] = lambda: None) -> float:
    """The median of as many calls as fit in a second, and of at least three unless they pass five seconds."""
    times: list[float] = []
    start = time.perf_counter()
    while len(times) < 101 and time.perf_counter() - start < (5 if len(times) < 3 else 1):
        reset()
        times.append(timed(call)[0])
    return statistics.median(times)


def peak_memory() -> int:
    """The most bytes that this process has held in RAM."""
    # On Linux, `ru_maxrss` starts from the parent's peak and cannot be reset.
    with contextlib.suppress(OSError, IndexError):
        return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def reset_peak_memory() -> None:
    """Forgets what building a model took, where the system allows it."""
    with contextlib.suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")


def stream(worker: Callable[..., Iterator[Row]], *arguments: Any, patience: float = 900) -> Generator[Row, None, None]:
    """Runs a generator in a new process and passes on what it yields.

    Raises:
        TimeoutError: If it yields nothing for `patience` seconds, or for the "patience" of its last row.
        ChildProcessError: If it dies. Its traceback is on stderr.
    """
    context = multiprocessing.get_context("spawn")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_send_all, args=(sender, worker, arguments))
    process.start()
    sender.close()
    try:
        wait = patience
        while receiver.poll(wait):
            if (row := receiver.recv()) is None:
                return
            wait = row.pop("patience", patience)
            yield row
        raise TimeoutError(f"stopped at the limit of {wait:.3g} s")
    except EOFError:
        process.join()
        raise ChildProcessError(f"its process ended with code {process.exitcode}") from None
    finally:
        process.kill()
        process.join()


def _send_all(sender: Connection, worker: Callable[..., Iterator[Row]], arguments: tuple) -> None:
    for row in worker(*arguments):
        sender.send(row)
    sender.send(None)


def isolated(function: Callable[..., Row], *arguments: Any) -> Row:
    """The result of one call in a new process."""
    (row,) = stream(_once, function, *arguments)
    return row


def _once(function: Callable[..., Row], *arguments: Any) -> Iterator[Row]:
    yield function(*arguments)


def in_turn(calls: dict[Any, Callable[[], Any]], repeats: int = 7) -> tuple[dict[Any, float], dict[Any, Any]]:
    """The median time and the result of each call. They take turns, since the machine's speed changes."""
    import jax

    results = {name: jax.block_until_ready(call()) for name, call in calls.items()}
    rounds = [
        [timed(lambda call=call: jax.block_until_ready(call()))[0] for call in calls.values()] for _ in range(repeats)
    ]
    return dict(zip(calls, map(statistics.median, zip(*rounds, strict=True)), strict=True)), results


def row_or_failure(run: Callable[..., Row], *args: Any) -> Row:
    """`run(*args)`, in a process of its own."""
    try:
        return isolated(run, *args)
    except (TimeoutError, ChildProcessError) as error:
        return {"failure": str(error)}
