"""Serves any model over HTTP with Ray Serve. It needs `pip install "ray[serve]"`.

python examples/http_server.py model.onnx
curl localhost:8000 --json '{"x": [[1, 2, 3]]}'
"""

import asyncio
import json
import os
import sys

import numpy as np
from ray import serve
from starlette.requests import Request
from starlette.responses import Response

import graphkiln as gk

THREADS = 1


@serve.deployment(ray_actor_options={"num_cpus": THREADS}, num_replicas=1)
class Server:
    def __init__(self, program: gk.Program) -> None:
        self.model = gk.compile(program, threads=THREADS)

    async def __call__(self, request: Request) -> Response:
        try:
            # A run releases the GIL, so the replica goes on taking requests.
            answer, status = await asyncio.to_thread(self.model.run, await request.json()), 200
        except (gk.InputError, ValueError) as error:
            answer, status = {"error": str(error)}, 400
        return Response(json.dumps(answer, default=np.ndarray.tolist), status, media_type="application/json")


if __name__ == "__main__":
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    # A program travels to the replicas with its weights, so they need no copy of the file.
    serve.run(Server.bind(gk.parse_onnx(sys.argv[1])), blocking=True)
