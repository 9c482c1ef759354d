import asyncio
import threading

from medquorum.runtime.threads import in_thread


def test_cancelling_twice_leaves_the_loop_running_while_the_thread_computes():
    began, may_end, ended_by = threading.Event(), threading.Event(), []

    async def compute():
        began.set()
        ended_by.append("the loop" if may_end.wait(60) else "giving up")

    async def cancel_twice():
        task = asyncio.create_task(in_thread(compute()))
        await asyncio.to_thread(began.wait)
        for _ in range(2):
            task.cancel()
            await asyncio.sleep(0.01)
        may_end.set()
        await asyncio.wait([task])
        return task.cancelled()

    assert asyncio.run(cancel_twice())
    assert ended_by == ["the loop"]
