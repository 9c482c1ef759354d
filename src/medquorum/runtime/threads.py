"""Running a coroutine on a loop and a thread of its own."""

import asyncio
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from functools import partial
from typing import Any, TypeVar

T = TypeVar("T")


@contextmanager
def _started(work: Coroutine[Any, Any, T]) -> Iterator[tuple[Future[T], Callable[[], object]]]:
    """Its outcome, and a way to cancel it. Leaving the block waits for it to end."""
    with closing(asyncio.new_event_loop()) as loop, ThreadPoolExecutor(1) as thread:
        task = loop.create_task(work)
        yield thread.submit(loop.run_until_complete, task), partial(loop.call_soon_threadsafe, task.cancel)


async def in_thread(work: Coroutine[Any, Any, T]) -> T:
    """So that a site keeps voting and serving blobs while its program computes."""
    with _started(work) as (outcome, cancel):
        ending = asyncio.gather(asyncio.wrap_future(outcome), return_exceptions=True)
        try:
            await asyncio.shield(ending)
        finally:
            cancel()
            # Leaving the block any sooner would stop this loop until the thread had ended.
            while not ending.done():
                with suppress(asyncio.CancelledError):
                    await asyncio.shield(ending)
        return outcome.result()


def run_to_end(work: Coroutine[Any, Any, T]) -> T:
    """`asyncio.run`, which also works where a loop is running already, as in a notebook."""
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:
        with _started(work) as (outcome, cancel):
            try:
                return outcome.result()
            finally:
                cancel()
    return asyncio.run(work)
