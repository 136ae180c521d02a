"""Memory that remembers who touched each four-byte word, and so sees a race whichever thread ran first."""

import numpy as np

WARP = 32


class Fault(Exception):
    """Something whose outcome on a card is undefined."""


class Barriers:
    """When the threads of each program, and of each warp, last met. Threads are numbered across the grid."""

    def __init__(self, programs, threads):
        self.now, self.threads = 1, threads
        self._last = {size: np.zeros(programs * threads // size, int) for size in (WARP, threads)}

    def meet(self, who, size):
        self._last[size][who // size] = self.now
        self.now += 1

    def separate(self, who, earlier, sizes=None):
        """Whether a barrier lies between each thread and all the `earlier` accesses of its word."""
        first, last, when = earlier
        ordered = when == 0
        for size in sizes or self._last:
            together = (first // size == who // size) & (last // size == who // size)
            ordered |= together & (self._last[size][who // size] >= when)
        return ordered


class Memory:
    """Separate allocations, each given as its words. An access names one of them and an offset in bytes."""

    def __init__(self, name, allocations, barriers, written):
        self._name, self._barriers = name, barriers
        self._sizes = np.array([4 * len(words) for words in allocations])
        self._starts = (np.cumsum(self._sizes) - self._sizes) // 4
        self._words = np.concatenate(allocations)
        self._written = np.full(len(self._words), written)
        # For each word: the first and the last of the threads that touched it, and when. Time 0 is never.
        self._readers, self._writers = np.zeros((2, 3, len(self._words)), np.int32)

    def contents(self):
        return np.split(self._words, self._starts[1:])

    def load(self, who, allocation, offset, count):
        """`count` words for each thread."""
        places, who = self._places(allocation, offset, count), np.repeat(who, count)
        self._refuse_race(who, self._writers[:, places], "a read after another thread's write")
        if not self._written[places].all():
            raise Fault(f"a read of {self._name} memory that nothing wrote")
        # Earlier readers stay on record, unless the whole program has met since.
        again = ~self._barriers.separate(who, self._readers[:, places], [self._barriers.threads])
        self._record(self._readers, places, who, places[~again], who[~again])
        return self._words[places].reshape(-1, count)

    def store(self, who, allocation, offset, words):
        count = words.shape[1]
        places, who = self._places(allocation, offset, count), np.repeat(who, count)
        self._refuse_race(who, self._writers[:, places], "a write after another thread's write")
        self._refuse_race(who, self._readers[:, places], "a write after another thread's read")
        self._words[places], self._written[places] = words.ravel(), True
        if (self._words[places] != words.ravel()).any():
            raise Fault(f"a race in {self._name} memory: threads write different values to one place")
        self._record(self._writers, places, who, places, who)

    def _places(self, allocation, offset, count):
        known = (allocation >= 0) & (allocation < len(self._sizes))
        if not known.all() or (offset < 0).any() or (offset + 4 * count > self._sizes[allocation]).any():
            raise Fault(f"an access out of bounds of {self._name} memory")
        if (offset % (4 * count)).any():
            raise Fault(f"a misaligned access to {self._name} memory")
        return ((self._starts[allocation] + offset // 4)[:, None] + np.arange(count)).ravel()

    def _refuse_race(self, who, earlier, kind):
        own = (earlier[0] == who) & (earlier[1] == who)
        if not (own | self._barriers.separate(who, earlier)).all():
            raise Fault(f"a race in {self._name} memory: {kind}, with no barrier between")

    def _record(self, table, places, who, fresh_places, fresh_who):
        first, last, when = table
        first[fresh_places] = last[fresh_places] = fresh_who
        np.minimum.at(first, places, who.astype(np.int32))
        np.maximum.at(last, places, who.astype(np.int32))
        when[places] = self._barriers.now
