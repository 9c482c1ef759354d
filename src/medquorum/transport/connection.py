"""A site's place at the brokers, which outlasts any one session."""

import asyncio
import itertools
import logging
import secrets
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Generic, TypeVar

import msgspec

from medquorum.crypto.keys import Identity
from medquorum.transport.brokers import Brokers
from medquorum.transport.session import Message, Session, log_in
from medquorum.transport.subjects import API, token
from medquorum.transport.wire import DialFailed, Egress

PATIENCE = 2.5
"""Seconds that a request waits for its answer, beyond the time that the wire is busy."""
CUT_OFF_CHECKS = 5
"""A broker that has no JetStream leader for so many checks, longer than an election, is left."""

logger = logging.getLogger(__name__)
Item = TypeVar("Item")
Answer = asyncio.Future[Message | None]


class Backlog(Generic[Item]):
    """A queue that is bounded in bytes, and loses what does not fit."""

    _OVERHEAD = 256

    def __init__(self, limit: int = 32 * 2**20) -> None:
        self._items: deque[tuple[Item, int]] = deque()
        self._room = limit
        self._filled = asyncio.Event()

    def __bool__(self) -> bool:
        return bool(self._items)

    def put(self, item: Item, size: int) -> bool:
        size += self._OVERHEAD
        if size > self._room:
            return False
        self._room -= size
        self._items.append((item, size))
        self._filled.set()
        return True

    def pop(self) -> Item:
        item, size = self._items.popleft()
        self._room += size
        return item

    async def get(self) -> Item:
        while not self._items:
            self._filled.clear()
            await self._filled.wait()
        return self.pop()


class Refusal(msgspec.Struct):
    err_code: int = 0


class Reply(msgspec.Struct):
    """What matters in an answer from JetStream."""

    error: Refusal | None = None


class Connection:
    def __init__(self, brokers: Brokers, identity: Identity, egress: Egress) -> None:
        self.brokers, self.me = brokers, token(identity.name)
        self.session: Session | None = None
        self.problems: dict[str, DialFailed] = {}
        """Why the last attempt failed, by URL, while there is no session."""
        self.tried = asyncio.Event()
        """Set once there has been a session, or every broker has failed."""
        self._identity, self._egress, self._trust = identity, egress, egress.trusting(brokers.authority)
        self._online = asyncio.Event()
        self._unsent: Backlog[tuple[str, bytes, str]] = Backlog()
        self._subscriptions: dict[int, tuple[str, Callable[[Message], None]]] = {}
        self._answers: dict[str, Answer] = {}
        self._numbers = itertools.count(1)
        self._run = secrets.token_hex(8)  # An answer meant for the site's last process must fit no ticket.

    async def stay_connected(self) -> None:
        # Every site goes through the list in one order, so they meet at one broker and save a hop.
        first = "wss" if self._egress.proxy else "tls"
        urls = sorted(self.brokers.urls, key=lambda url: not url.startswith(first))
        pause = 0.05
        while True:
            for url in urls:
                try:
                    session = await self.log_in(url)
                except DialFailed as problem:
                    if url not in self.problems:
                        logger.info("%s: %s", url, problem)
                    self.problems[url] = problem
                    continue
                pause = 0.05
                try:
                    await self._stay(session)
                finally:
                    await self.leave()
            self.tried.set()
            await asyncio.sleep(pause)
            pause = min(pause * 1.5, 1.0)

    async def log_in(self, url: str) -> Session:
        session = await log_in(url, self._trust, self._egress, self._identity, self._deliver)
        session.subscribe(f"to.{self.me}.*.reply.*", 0)
        for number, (subject, _) in self._subscriptions.items():
            session.subscribe(subject, number)
        while self._unsent:
            session.publish(*self._unsent.pop())
        self.session = session
        self.problems.clear()
        self._online.set()
        self.tried.set()
        return session

    async def _stay(self, session: Session) -> None:
        """Until the session ends, or its broker seems cut off from the other brokers."""
        session.ended.add_done_callback(lambda _: self._forget(session))
        failures = 0
        while failures < CUT_OFF_CHECKS or self.brokers.replicas == 1:
            check = time.monotonic() + PATIENCE
            failures = 0 if await self.has_jetstream() else failures + 1
            await asyncio.wait([session.ended], timeout=max(0, check - time.monotonic()))
            if session.ended.done():
                break

    def _forget(self, session: Session) -> None:
        if self.session is session:
            self.session = None
            self._online.clear()
            for answer in self._answers.values():
                if not answer.done():
                    answer.set_result(None)

    async def leave(self) -> None:
        if session := self.session:
            self._forget(session)
            await session.close()

    async def online(self) -> Session:
        while self.session is None:
            await self._online.wait()
        return self.session

    async def settle(self) -> None:
        """Give the broker a moment to take what was written."""
        if self.session:
            await asyncio.wait([self.session.ping()], timeout=PATIENCE)

    def publish(self, subject: str, data: bytes, reply: str = "") -> None:
        if self.session:
            self.session.publish(subject, data, reply)
        else:
            self._unsent.put((subject, data, reply), len(data))

    @contextmanager
    def subscribed(self, subject: str, receive: Callable[[Message], None]) -> Iterator[None]:
        number = next(self._numbers)
        self._subscriptions[number] = subject, receive
        if self.session:
            self.session.subscribe(subject, number)
        try:
            yield
        finally:
            del self._subscriptions[number]
            if self.session:
                self.session.unsubscribe(number)

    def _deliver(self, number: int, message: Message) -> None:
        if number in self._subscriptions:
            self._subscriptions[number][1](message)
        elif (answer := self._answers.get(message.subject)) and not answer.done():
            answer.set_result(message)

    def ask(self, subject: str, data: bytes, of: str = "broker", headers: bytes = b"") -> Answer:
        """Send a request. The answer is None if the session ends first; cancel it to stop waiting."""
        answer: Answer = asyncio.get_running_loop().create_future()
        if self.session is None:
            answer.set_result(None)
            return answer
        reply = f"to.{self.me}.{of}.reply.{self._run}{next(self._numbers)}"
        self._answers[reply] = answer
        answer.add_done_callback(lambda _: self._answers.pop(reply))
        self.session.publish(subject, data, reply, headers)
        return answer

    async def arrives(self, answer: Answer) -> bool:
        """Wait a while. An answer that is only queued behind others on a slow wire is not late."""
        if not answer.done():
            await asyncio.wait([answer], timeout=PATIENCE)
        if not answer.done() and self.session:
            either: list[asyncio.Future[Any]] = [answer, self.session.ping()]
            began = time.monotonic()
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
            # A slow ping says that the request was slow to leave too.
            await asyncio.wait([answer], timeout=min(PATIENCE, 2 * (time.monotonic() - began)))
        return answer.done()

    async def jetstream(self, request: str, body: object = None) -> Reply | None:
        """JetStream's answer, if it gave one."""
        answer = self.ask(f"{API}.{request}", b"" if body is None else msgspec.json.encode(body))
        try:
            message = answer.result() if await self.arrives(answer) else None
            return msgspec.json.decode(message.data, type=Reply) if message else None
        except (ValueError, RecursionError):
            return None
        finally:
            answer.cancel()

    async def has_jetstream(self) -> bool:
        reply = await self.jetstream("INFO")
        return reply is not None and reply.error is None
