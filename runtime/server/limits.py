"""How long the server waits for a client, and how much memory it keeps for all of them."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

from quantkit.runtime.server.errors import ApiError


@dataclass(frozen=True, kw_only=True)
class Limits:
    request_seconds: float = 55  # for a request's headers to arrive, and again for its body
    stall_seconds: float = 30  # for a client to take some of the output that waits for it
    connections: int = 2048
    body_bytes: int = 64_000_000  # of all requests that have yet to reach the engine
    output_bytes: int = 64_000_000  # of all answers that have yet to be sent
    spared_bytes: int = 16_000  # a body or an answer this small is never pushed out


class Room:
    """Memory that requests share. When it runs out, whoever has stood still longest must go."""

    def __init__(self, size: int, spared: int, contents: str) -> None:
        self.size, self.used = size, 0
        self.shares: dict[Share, None] = {}  # in the order of their last progress
        self._spared, self._contents = spared, contents

    @asynccontextmanager
    async def share(self, seconds: float | None = None) -> AsyncIterator["Share"]:
        """The block ends in a 429 if it is pushed out, and in TimeoutError after `seconds`."""
        share = Share(self, asyncio.timeout(seconds))
        self.shares[share] = None
        try:
            async with share.deadline:
                yield share
        except TimeoutError:
            if share in self.shares:
                raise
            raise self.refusal() from None
        finally:
            self._release(share)

    def refusal(self) -> ApiError:
        message = f"The server's {self.size:,} bytes for {self._contents} are in use."
        return ApiError(429, f"{message} Try again shortly.", code="rate_limit_exceeded")

    def make_space(self, asker: "Share") -> None:
        for share in list(self.shares):
            if self.used <= self.size:
                break
            if share.size > self._spared and (share is asker or not share.settled):
                self._release(share)
                if not share.deadline.expired():
                    share.deadline.reschedule(0)

    def _release(self, share: "Share") -> None:
        if share in self.shares:
            del self.shares[share]
            self.used -= share.size


class Share:
    def __init__(self, room: Room, deadline: asyncio.Timeout) -> None:
        self._room, self.deadline = room, deadline
        self.size, self.settled = 0, False

    def add(self, size: int, *, progress: bool = True) -> None:
        """A negative `size` gives some back. Growth is no `progress` if the client is behind."""
        room = self._room
        if self in room.shares:
            self.size += size
            room.used += size
            if progress:
                room.shares[self] = room.shares.pop(self)
            if room.used > room.size:
                room.make_space(self)

    def settle(self) -> None:
        """The client has done its part, so there is no deadline, and no other pushes it out."""
        if self not in self._room.shares:
            raise self._room.refusal()
        self.settled = True
        self.deadline.reschedule(None)
