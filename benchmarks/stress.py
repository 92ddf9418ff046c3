"""Every kind of bad client at once against one `quantkit serve`, beside a good one.

    python benchmarks/stress.py HuggingFaceTB/SmolLM2-135M-Instruct --kv-memory 1GB

It fails unless the good client's answers are those of the idle server,
/health always answers within a second, and memory stays within 300 MB of idle. Memory is the
server's resident size. The pages of the KV pool become resident only as they are first used, so
the pool is filled before idle is measured.
"""

import asyncio
import json
import random
import resource
import sys
import threading
import time
from collections import Counter
from collections.abc import Awaitable
from contextlib import suppress
from typing import Any

import httpx
import psutil
from arguments import script_parser
from client import serve_command, started

CHAT, COMPLETE = "/v1/chat/completions", "/v1/completions"
WORDS = ["river", "stone", "light", "garden", "window", "music", "paper", "winter"]
PATIENCE = 62  # seconds, within which the server must close a connection that does nothing


def words(count: int, seed: object) -> str:
    return " ".join(random.Random(str(seed)).choices(WORDS, k=count))


def ask(text: str, **options: object) -> dict[str, object]:
    return {"messages": [{"role": "user", "content": text}], "temperature": 0, **options}


class Clients:
    def __init__(self, port: int) -> None:
        self.port, self.retries = port, Counter[str]()
        self.http = httpx.AsyncClient(
            base_url=f"http://127.0.0.1:{port}", timeout=None, trust_env=False
        )

    async def post(self, who: str, path: str, body: object) -> httpx.Response:
        """As the SDKs do, it tries again after a 429."""
        raw = body if isinstance(body, bytes) else json.dumps(body).encode()
        while (reply := await self.http.post(path, content=raw)).status_code == 429:
            self.retries[who] += 1
            await asyncio.sleep(1)
        return reply

    async def metric(self, name: str) -> float:
        lines = (await self.http.get("/metrics")).text.splitlines()
        return sum(
            float(line.split()[-1]) for line in lines if line.startswith(f"quantkit_{name} ")
        )

    async def open(self, body: bytes | None, sent: int | None = None) -> tuple[Any, Any]:
        reader, writer = await asyncio.open_connection("127.0.0.1", self.port, limit=1024)
        if body is not None:
            head = f"POST {COMPLETE} HTTP/1.1\r\nHost: x\r\nContent-Length: {len(body)}\r\n\r\n"
            writer.write(head.encode())
            for at in range(0, sent or len(body), 65_536):
                writer.write(body[at : min(at + 65_536, sent or len(body))])
                await writer.drain()
        return reader, writer

    async def fill_pool(self) -> None:
        while await self.metric("kv_blocks_cached") < await self.metric("kv_blocks") - 80:
            prompt = random.choices(range(100, 250), k=1024)
            reply = await self.post("fill", COMPLETE, {"prompt": prompt, "max_tokens": 1})
            reply.raise_for_status()

    async def good(self) -> list[object]:
        bodies = [ask(f"Name {n} rivers.", max_tokens=24, logprobs=True) for n in range(2, 6)]
        replies = await asyncio.gather(*(self.post("good", CHAT, body) for body in bodies))
        return [reply.raise_for_status().json()["choices"] for reply in replies]

    async def unread_stream(self, tokens: int) -> str:
        body = {"prompt": [*"abcde"], "n": 128, "max_tokens": tokens, "ignore_eos": True}
        _, writer = await self.open(json.dumps(body | {"stream": True}).encode())
        name = 'dropped_connections_total{reason="not_reading"}'
        start = time.monotonic()
        while not await self.metric(name):
            await asyncio.sleep(1)
            busy = await self.metric("requests_running")
            start = time.monotonic() if busy else start
            assert time.monotonic() - start < PATIENCE, "the unread stream was kept"
        writer.close()
        return "dropped"

    async def malformed(self) -> str:
        lists = (b"1," * 1_900_000 + b"1", b"{}," * 1_260_000 + b"1", b"{}," * 240_000 + b"1")
        bodies = [b'{"messages":[%s]}' % each for each in lists]
        asked = (self.post("malformed", p, b) for p in (CHAT, "/v1/messages") for b in bodies)
        assert {reply.status_code for reply in await asyncio.gather(*asked)} == {400}
        return "400"

    async def stalled(self, count: int, body: bytes | None) -> str:
        async def one() -> None:
            with suppress(ConnectionError):
                reader, writer = await self.open(body, body and len(body) - 1)
                try:
                    await asyncio.wait_for(reader.read(), PATIENCE)
                finally:
                    writer.close()

        await asyncio.gather(*(one() for _ in range(count)))
        return "all closed"

    async def logprobs(self, tokens: int) -> str:
        body = ask("Hi", n=128, logprobs=True, top_logprobs=20, ignore_eos=True, temperature=1)
        assert (await self.post("scores", CHAT, body | {"max_tokens": 4000})).status_code == 400
        reply = await self.post("scores", CHAT, body | {"max_tokens": tokens})
        assert reply.content.count(b'"top_logprobs"') == 128 * tokens
        return f"answered in {len(reply.content) / 1e6:.0f} MB, and 400 for 4,000 tokens"

    async def long_prompts(self) -> str:
        text = words(700_000, 0)[:3_900_000]
        body = json.dumps({"prompt": text}).encode()
        for _, writer in await asyncio.gather(*(self.open(body) for _ in range(4))):
            writer.close()
        for path, each in ((COMPLETE, body), (CHAT, ask(text))):
            reply = await self.post("long", path, each)
            assert reply.json()["error"]["code"] == "context_length_exceeded"
        counted = await self.post("long", "/tokenize", body)
        return f"400, and {counted.json()['count']:,} tokens are still counted"

    async def stop_strings(self) -> str:
        stops = [words(200, n)[:1024] for n in range(64)]
        plain = ask("Count to 100.", max_tokens=100)
        replies = [await self.post("stops", CHAT, plain | own) for own in ({}, {"stop": stops})]
        assert replies[0].json()["choices"] == replies[1].json()["choices"]
        return "the same answer"

    async def cached(self, text: str, salt: str) -> bool:
        reply = await self.post("users", CHAT, ask(text, max_tokens=1, cache_salt=salt))
        return bool(reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"] >= 480)

    async def users(self) -> str:
        async def turn(salt: str) -> int:
            return sum(await asyncio.gather(*(self.cached(words(500, n), salt) for n in range(12))))

        # A turn that waits behind the 128 long answers finds that they have taken the pool.
        hits = [await turn("a")]
        while hits[-1] < 12 and len(hits) < 4:
            hits.append(await turn("a"))
        assert (hits[0], hits[-1], await turn("b")) == (0, 12, 0), hits
        return f"{hits} hit in each turn, and none with another cache_salt"


class Watch(threading.Thread):
    """Polls /health, on a new connection each time, and the server's memory."""

    def __init__(self, pid: int, port: int) -> None:
        super().__init__(daemon=True)
        self._process, self._url = psutil.Process(pid), f"http://127.0.0.1:{port}/health"
        self.idle = self.peak = self._process.memory_info().rss
        self.seconds: list[float] = []
        self.done = threading.Event()

    def run(self) -> None:
        threading.Thread(target=self._weigh, daemon=True).start()
        with httpx.Client(timeout=60, trust_env=False, headers={"Connection": "close"}) as http:
            while not self.done.wait(0.1):
                start = time.perf_counter()
                try:
                    http.get(self._url).raise_for_status()
                    self.seconds.append(time.perf_counter() - start)
                except httpx.HTTPError:
                    self.seconds.append(float("inf"))

    def _weigh(self) -> None:
        while not self.done.wait(0.01):
            self.peak = max(self.peak, self._process.memory_info().rss)


async def report(name: str, work: Awaitable[str]) -> bool:
    try:
        print(f"{name}: {await work}", flush=True)
    except Exception as error:
        print(f"{name}: FAILED, {error!r}", flush=True)
        return False
    return True


async def stress(pid: int, port: int, tokens: int) -> bool:
    clients = Clients(port)
    await clients.fill_pool()
    expected, watch = await clients.good(), Watch(pid, port)
    watch.start()
    rows = {
        "An unread stream of 5 prompts, n 128": clients.unread_stream(16),
        "3.8 MB of bad messages": clients.malformed(),
        "200 half-sent bodies": clients.stalled(200, b" " * 3_900_000),
        "1,030 silent connections": clients.stalled(1030, None),
        f"n 128, top_logprobs 20, {tokens} tokens": clients.logprobs(tokens),
        "3.9 MB prompts whose clients left": clients.long_prompts(),
        "64 long stop strings": clients.stop_strings(),
        "12 users with 500-token chats": clients.users(),
    }
    running, rounds = asyncio.gather(*(report(*row) for row in rows.items())), []
    while not running.done():
        await asyncio.sleep(1)
        rounds.append(await clients.good() == expected)
    watch.done.set()
    watch.join()
    worst, grown = max(watch.seconds), (watch.peak - watch.idle) / 1e6
    print(
        f"Good client: {sum(rounds)} of {len(rounds)} rounds of {len(expected)} answers unchanged, "
        f"with {clients.retries['good']} retries after 429\n"
        f"/health: at worst {worst:.2f} s of {len(watch.seconds)} calls\n"
        f"Memory: at most {grown:.0f} MB over the {watch.idle / 1e6:.0f} MB of idle, pool included"
    )
    return all(await running) and all(rounds) and worst < 1 and grown <= 300


def main() -> None:
    parser = script_parser(__doc__)
    parser.add_argument("model")
    parser.add_argument("--kv-memory", default="1GB", help="It is filled first, so keep it small.")
    parser.add_argument("--tokens", type=int, default=400, help="In each answer with logprobs.")
    parser.add_argument("--threads", help="For the server.")
    given = parser.parse_args()
    options = ["--threads", given.threads] if given.threads else []
    with started(serve_command(given.model, "--kv-memory", given.kv_memory, *options)) as server:
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)  # the server keeps the old one
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 2048), hard))
        passed = asyncio.run(stress(server[0].pid, server[1], given.tokens))
    sys.exit(0 if passed else "The server did not hold.")


if __name__ == "__main__":
    main()
