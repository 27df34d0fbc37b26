"""CALVIN's windows in waves from an HTTP server on loopback, with and without 30 ms added to each request."""

import asyncio
import multiprocessing
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import click
from aiohttp import web

from benchmarks import measuring
from benchmarks.measuring import medians, report
from playshards import WindowLoader


def _serve(folder: Path, listener: socket.socket) -> None:
    async def answer(request: web.Request) -> web.FileResponse:
        await asyncio.sleep(int(request.match_info["delay"]) / 1000)
        return web.FileResponse(files[request.match_info["name"]])

    files = {path.relative_to(folder).as_posix(): path for path in folder.rglob("*")}
    application = web.Application()
    application.router.add_get("/{delay}/{name:.+}", answer)
    web.run_app(application, sock=listener, print=None, access_log=None)


@contextmanager
def served(folder: Path) -> Iterator[str]:
    """The address of a server that has the folder under /<milliseconds of delay>."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = multiprocessing.get_context("spawn").Process(target=_serve, args=(folder, listener))
        server.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.kill()


def rate(url: str, budget: int) -> float:
    """Windows per second over a first epoch."""
    loader = WindowLoader(measuring.design_windows(url), decoded_bytes=budget, frame_cache_bytes=0)
    windows_per_second = measuring.windows_per_second(loader)
    measuring.require_waves(loader)
    return windows_per_second


@click.command(help=__doc__)
@measuring.data_option
@measuring.work_option
@measuring.frames_for_waves_option
@measuring.repeats_option
def main(data: Path, work: Path, frames: int, repeats: int) -> None:
    shards = measuring.design_shards(data, work, frames)
    budget = measuring.decoded_budget(measuring.design_windows(shards))
    with served(shards) as url:
        rates = medians({delay: partial(rate, f"{url}/{delay}", budget) for delay in ("0", "30")}, repeats)
    report("windows/s without a delay", rates["0"])
    report("with 30 ms added / without", rates["30"] / rates["0"])


if __name__ == "__main__":
    main()
