"""Each order from an HTTP server on loopback, with and without 30 ms added to every request."""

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
from playshards import WindowLoader, WindowStream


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

        def rate(order: dict[str, Any], delay: int) -> float:
            windows = measuring.design_windows(f"http://127.0.0.1:{listener.getsockname()[1]}/{delay}")
            batches = 20 if order["shuffle"] == "global" else None
            return measuring.windows_per_second(
                WindowLoader(WindowStream(windows, **order), batches_per_epoch=batches)
            )

        budget = measuring.decoded_budget(measuring.design_windows(shards))
        orders: dict[str, dict[str, Any]] = {
            "decoded waves": {"shuffle": "streaming", "decoded_bytes": budget},
            "compressed waves": {"shuffle": "streaming", "pool_bytes": pool_mb << 20},
            "global": {"shuffle": "global"},
        }
        for name, order in orders.items():
            rates = medians({f"{delay} ms": partial(rate, order, delay) for delay in (0, 30)}, repeats)
            for delay, found in rates.items():
                report(f"{name}, {delay} added: windows/s", found)
            kept = rates["30 ms"] / rates["0 ms"]
            report(f"{name}: share of its rate kept", kept)
        server.terminate()


if __name__ == "__main__":
    main()
