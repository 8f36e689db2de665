"""A progress bar that appears only on long runs, in a terminal or a notebook."""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Protocol

_DELAY_SECONDS = 2  # before the bar appears
_UNKNOWN_TOTAL_DELAY_FACTOR = 5  # allows for compilation in a run of unknown length

type DescribeFn = Callable[[], tuple[str, float | None]]  # a label, and the projected total


class ProgressCallback(Protocol):
    def __call__(self, amount: int, describe: DescribeFn | None = None) -> None:
        """`describe` is called only if the bar is visible."""


@contextmanager
def progress_bar(total: int | None, unit: str, enabled: bool) -> Iterator[ProgressCallback]:
    """Yield a thread-safe progress callback. The bar appears only after an initial delay."""
    delay = _DELAY_SECONDS * (1 if total else _UNKNOWN_TOTAL_DELAY_FACTOR)
    enabled = enabled and _is_interactive()
    start_time, lock, completed, bar = 0.0, threading.Lock(), 0, None

    def report_progress(amount: int, describe: DescribeFn | None = None) -> None:
        nonlocal start_time, completed, bar
        with lock:
            start_time, completed = start_time or time.perf_counter(), completed + amount
            if (
                bar is None
                and enabled
                and completed != total
                and time.perf_counter() - start_time > delay
            ):
                from tqdm.auto import tqdm

                initial = completed - amount
                bar = tqdm(
                    total=total, initial=initial, unit=f" {unit}", unit_scale=True, leave=False
                )
            if bar is None:
                return
            if describe is not None:
                label, projected_total = describe()
                bar.total = projected_total and max(projected_total, completed)
                bar.set_description(label, refresh=False)
            bar.update(amount)

    try:
        yield report_progress
    finally:
        if bar is not None:
            bar.close()


def _is_interactive() -> bool:
    """Return whether stderr is a terminal, or the process is a Jupyter kernel, as on Colab."""
    get_shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)
    if getattr(get_shell(), "kernel", None) is not None:
        return True
    try:
        return sys.stderr.isatty()
    except (AttributeError, ValueError):  # stderr is None, a minimal replacement, or closed
        return False
