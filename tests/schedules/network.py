"""Brokers and lines that misbehave as a seed says, and sites that vote twice."""

import asyncio
from collections import Counter, defaultdict

from medquorum.ledger.messages import Vote, decode, encode

_SIDES = (0, 1)


class Log:
    """One broker's copy of one epoch's log."""

    def __init__(self):
        self.messages, self.grown = [], asyncio.Event()

    def add(self, message):
        self.messages.append(message)
        self.grown.set()
        self.grown.clear()


class Network:
    """Two brokers, which hold the same logs until a fault parts them. A site reads from one of them."""

    def __init__(self, random, ledger, traitors, watch):
        self.random, self._ledger, self._traitors, self._watch = random, ledger, traitors, watch
        self._loop = asyncio.get_running_loop()
        self.links = {}
        self.logs = defaultdict(Log)
        self.latency = random.choice([0.002, 0.02, 0.05])
        self.loss, self.repeats, self.lag = (random.choice([0, 0, 0.01, 0.05]) for _ in range(3))
        self.diverging = []
        self.parted = []
        """Sets of sites that reach neither the rest nor the brokers."""
        self.hoards = []
        """Pairs of a site and a stage: only that site hears such votes, and only its votes are heard."""
        self.counts, self.conflicted = Counter(), False
        self._echoed = {}

    def calm(self):
        self.loss = self.repeats = self.lag = 0
        self.diverging, self.parted, self.hoards = [], [], []

    def wipe(self):
        """Positions begin again, so readers wait at cursors that mean nothing any more."""
        sides = self.random.choice([(0,), (1,), _SIDES])
        for (_, side), log in self.logs.items():
            if side in sides:
                log.messages.clear()

    def reaches(self, one, other=None):
        """Without `other`, whether it reaches the brokers."""
        return not self.parted or all((one in part) == (other in part) for part in self.parted)

    def delay(self):
        late = self.lag and self.random.random() < self.lag
        return self.random.random() * (3.0 if late else self.latency)

    def loses(self):
        return self.loss and self.random.random() < self.loss

    def _carry(self, deliver, *arguments):
        if self.loses():
            self.counts["lost messages"] += 1
            return
        self._loop.call_later(self.delay(), deliver, *arguments)
        if self.repeats and self.random.random() < self.repeats:
            self.counts["repeated messages"] += 1
            self._loop.call_later(3 * self.random.random(), deliver, *arguments)

    def append(self, site, epoch, data):
        self._watch(site, decode(data))
        if self.reaches(site):
            for sides in [(0,), (1,)] if self.diverging else [_SIDES]:
                self._carry(self._store, epoch, sides, data)

    def _store(self, epoch, sides, data):
        for side in sides:
            self.logs[epoch, side].add(data)

    def send(self, site, data, to):
        message = decode(data)
        self._watch(site, message)
        if isinstance(message, Vote):
            self._flatter(site, message)
            if site in self._traitors:
                return
        for other in self.links if to is None else [to]:
            self._pass(site, other, message, data)

    def _flatter(self, site, vote):
        """Sites that vote twice tell each site that they cast the very votes that it did."""
        for name, identity in self._traitors.items():
            if name != site:
                place = name, vote.stage, vote.epoch, vote.height
                self.conflicted |= self._echoed.setdefault(place, vote.hash) != vote.hash
                echo = Vote.sign(identity, self._ledger, vote.stage, vote.epoch, vote.height, vote.hash)
                self._pass(name, site, echo, encode(echo))

    def _pass(self, site, other, message, data):
        for hoarder, stage in self.hoards:
            if (
                (message.stage == stage and other != hoarder)
                if isinstance(message, Vote)
                else site == hoarder
            ):
                return
        if other != site and self.reaches(site, other):
            self._carry(self._deliver, other, data)

    def _deliver(self, site, data):
        if link := self.links.get(site):
            link.received.put_nowait(data)


class FaultyLink:
    """Implements `Link` for one life of one site. `act` comes before each effect, and may end that life."""

    def __init__(self, site, network, blobs, act):
        self._site, self._network, self.blobs, self._act = site, network, blobs, act
        self.received = asyncio.Queue()
        network.links[site] = self

    def append(self, epoch, message):
        self._act()
        self._network.append(self._site, epoch, message)

    async def log(self, epoch, after):
        network = self._network
        log = network.logs[epoch, network.random.choice(_SIDES)]
        while True:
            while len(log.messages) <= after:
                await log.grown.wait()
            await asyncio.sleep(network.delay() if network.reaches(self._site) else 0.5)
            while network.reaches(self._site) and len(log.messages) > after:
                after += 1
                yield after, log.messages[after - 1]

    async def drop_log(self, epoch):
        for side in _SIDES:
            self._network.logs[epoch, side].messages.clear()

    def send(self, message, to=None):
        self._act()
        self._network.send(self._site, message, to)

    async def inbox(self):
        while True:
            yield await self.received.get()

    async def fetch(self, address, size, holders):
        network = self._network
        for holder in holders:
            await asyncio.sleep(network.delay())
            link = network.links.get(holder)
            if link and address in link.blobs and network.reaches(self._site, holder) and not network.loses():
                self.blobs.put(link.blobs.get(address))
                return True
        return False
