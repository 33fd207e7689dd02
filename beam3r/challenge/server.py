"""Grand Challenge's invoke API: GET /health and POST /invoke."""

import asyncio
import gc
import logging
import socket
import sys
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import uvicorn
from fastapi import FastAPI
from fastapi.responses import JSONResponse

from beam3r.challenge.job import PLACEHOLDER_GRID, Engine, Generators, run_job
from beam3r.challenge.metadata import read_job
from beam3r.errors import InputError
from beam3r.geometry.grid import Patch
from beam3r.io.doses import write_patch
from beam3r.io.files import describe, is_out_of_memory
from beam3r.io.images import read_ct
from beam3r.io.made_with import for_log

log = logging.getLogger(__name__)


def bind(host: str, port: int) -> socket.socket:
    """Claim the port before the slow start-up. Until the server listens, connections are refused and retried."""
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, proto=socket.IPPROTO_TCP)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((host, port))
    except OSError as error:
        listener.close()
        raise OSError(error.errno, error.strerror, f"{host}:{port}") from error
    return listener


def serve_jobs(
    listener: socket.socket,
    engines: Sequence[Engine],
    input_dir: Path,
    output_dir: Path,
    *,
    generators: Generators | None = None,
    summed: bool = True,
) -> None:
    """Warm up, then serve until SIGTERM or Ctrl-C."""
    _warm_up([*engines, generators] if generators else engines)
    for engine in engines:
        log.info("%s: %s", engine.particle, for_log(engine.made_with))
    app = create_app(
        engines, input_dir, output_dir, generators=generators, summed=summed, is_stopping=lambda: server.should_exit
    )
    server: uvicorn.Server = uvicorn.Server(uvicorn.Config(app, log_level="error", lifespan="off"))
    listener.listen()
    log.info("Ready on http://%s:%d", *listener.getsockname()[:2])
    sys.stdout.flush()
    try:
        server.run([listener])
    finally:
        server.should_exit = True  # after a signal that Uvicorn does not handle, such as SIGHUP


def create_app(
    engines: Sequence[Engine],
    input_dir: Path,
    output_dir: Path,
    *,
    generators: Generators | None = None,
    summed: bool = True,
    is_stopping: Callable[[], bool] = lambda: False,
) -> FastAPI:
    """The API around warm engines. It keeps nothing else between calls: the platform repoints `input_dir` for each."""
    app = FastAPI(openapi_url=None, redirect_slashes=False)  # the platform treats a redirect as fatal
    by_particle = {engine.particle: engine for engine in engines}
    worker = ThreadPoolExecutor(1)  # overlapping calls queue here, so their outputs cannot mix

    def stop_if_asked() -> None:
        if is_stopping():
            raise InterruptedError("the server was asked to stop, so the job was abandoned")

    def run() -> JSONResponse:
        try:
            job = read_job(input_dir)
            run_job(
                job, by_particle[job.particle], output_dir, generators=generators, summed=summed, progress=stop_if_asked
            )
        except Exception as error:
            if not (isinstance(error, InputError | OSError) or is_out_of_memory(error)):
                log.exception("The job failed unexpectedly")
            print(f"error: {describe(error)}", file=sys.stderr, flush=True)  # the platform shows this line
            cause = describe(error).encode(errors="backslashreplace").decode()  # a file name need not be UTF-8
            return JSONResponse({"error": cause}, 422 if isinstance(error, InputError) else 500)
        return JSONResponse({"task": job.task, "maps": job.map_count}, 201)

    @app.get("/health")
    async def health() -> JSONResponse:
        return JSONResponse({"status": "ready"})

    @app.post("/invoke")
    async def invoke() -> JSONResponse:
        return await asyncio.wrap_future(worker.submit(run))

    return app


def _warm_up(engines: Sequence[Engine | Generators]) -> None:
    """Only /invoke is timed, so pay for every first use here."""
    for engine in engines:
        engine.warm_up()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "warm-up.mha")
        write_patch(path, PLACEHOLDER_GRID, Patch.empty())
        read_ct(path)
    gc.collect()
    gc.freeze()  # later collections skip the libraries' objects
