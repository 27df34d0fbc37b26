"""Both shuffles from an HTTP server on loopback, with and without 30 ms added to every request."""

import asyncio
import multiprocessing
import socket
from functools import partial
from pathlib import Path
from typing import Any

import click
from aiohttp import web

from benchmarks import measuring
from benchmarks.measuring import medians, report
from playshards.pipeline import WindowLoader, WindowStream


def serve(folder: Path, listener: socket.socket) -> None:
    """Serves /<milliseconds of delay>/<file>."""

    async def answer(request: web.Request) -> web.FileResponse:
        await asyncio.sleep(int(request.match_info["delay"]) / 1000)
        return web.FileResponse(files[request.match_info["name"]])

    files = {path.relative_to(folder).as_posix(): path for path in folder.rglob("*")}
    application = web.Application()
    application.router.add_get("/{delay}/{name:.+}", answer)
    web.run_app(application, sock=listener, print=None, access_log=None)


@click.command(help=__doc__)
@measuring.data_option
@measuring.work_option
@measuring.repeats_option
@click.option("--pool-mb", default=128, show_default=True, help="Small, so that an epoch has several waves.")
def main(data: Path, work: Path, repeats: int, pool_mb: int) -> None:
    shards = measuring.design_shards(data, work, 9600)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = multiprocessing.get_context("spawn").Process(
            target=serve, args=(shards, listener), daemon=True
        )
        server.start()

        def loader(shuffle: Any, delay: int) -> WindowLoader:
            dataset = measuring.design_windows(f"http://127.0.0.1:{listener.getsockname()[1]}/{delay}")
            stream = WindowStream(dataset, shuffle, pool_bytes=pool_mb << 20)
            return WindowLoader(stream, batches_per_epoch=None if shuffle == "streaming" else 60)

        for shuffle in ("streaming", "global"):
            runs = {
                f"{delay} ms": partial(measuring.windows_per_second, loader(shuffle, delay))
                for delay in (0, 30)
            }
            rates = medians(runs, repeats)
            for delay, rate in rates.items():
                report(f"{shuffle}, {delay} added: windows/s", rate)
            kept = rates["30 ms"] / rates["0 ms"]
            report(
                f"{shuffle}: share of its rate kept", kept, at_least=0.7 if shuffle == "streaming" else None
            )
        server.terminate()


if __name__ == "__main__":
    main()
