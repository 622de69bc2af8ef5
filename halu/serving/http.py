"""The HTTP interface. A request carries an image's bytes, and never names a path or a URL."""

import asyncio
import base64
import binascii
import hmac
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, Literal

from fastapi import FastAPI, HTTPException, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, Gauge, Histogram, generate_latest
from pydantic import BaseModel, ConfigDict, Field, ValidationError
from starlette.requests import ClientDisconnect

from halu import __version__

MAX_BODY_BYTES = 32 << 20
MAX_TEXT_CHARACTERS = 200_000
# A body that is still arriving is refused after this long without a byte, or this long in all.
STALL_SECONDS, UPLOAD_SECONDS = 15, 120
OPEN_PATHS = ("/health", "/docs", "/openapi.json")
LOOPBACK_NAMES = ("127.0.0.1", "localhost", "::1")

Answer = Callable[[str, dict[str, Any]], Awaitable[dict[str, Any]]]
"""A function from an action (`score`, or a value of `on_risk`) and an input to the result."""


class Body(BaseModel):
    """The JSON body of a request to `/score` or `/generate`."""

    model_config = ConfigDict(extra="forbid")

    id: str = Field("0", max_length=1000, description="Comes back in the reply.")
    image: str | None = Field(None, description="The image file's bytes, in base64.")
    question: str | None = Field(None, max_length=MAX_TEXT_CHARACTERS)
    context: str | None = Field(None, max_length=MAX_TEXT_CHARACTERS)
    output: str | None = Field(None, max_length=MAX_TEXT_CHARACTERS, description="Text to judge, for /score.")


# The body is read by hand, so that an oversized one is refused before it is held.
BODY = {
    "requestBody": {
        "required": True,
        "content": {
            "application/json": {"schema": Body.model_json_schema()},
            "application/octet-stream": {"schema": {"type": "string", "format": "binary"}},
        },
    }
}


@dataclass
class _Backlog:
    """The requests and the unfinished uploads that the server holds.

    An upload takes no place in the queue, so slow clients cannot keep others out.
    """

    max_queue: int
    queued: int = 0
    arriving_bytes: int = 0

    def check_room(self) -> None:
        """Refuse with status 503 if the queue is full, or if unfinished uploads hold too many bytes."""
        if self.queued >= self.max_queue:
            raise HTTPException(
                503, f"The queue of {self.max_queue} requests is full. Try again.", {"Retry-After": "1"}
            )
        if self.arriving_bytes >= self.max_queue * MAX_BODY_BYTES:
            raise HTTPException(503, "Too many uploads are under way. Try again.", {"Retry-After": "1"})


def build_api(answer: Answer, about: dict[str, Any], token: str | None, max_queue: int) -> FastAPI:
    """Return the FastAPI application.

    `answer` computes each result, and `about` is what `/health` reports. Clients must send `token`; if it is None, only
    this machine is answered. Requests beyond `max_queue` are refused.
    """
    api = FastAPI(title="halu", version=__version__, redoc_url=None)
    metrics = CollectorRegistry()
    seconds = Histogram("halu_request_seconds", "Requests and their time", ["action", "status"], registry=metrics)
    risks = Histogram("halu_risk", "Risks given", buckets=[step / 10 for step in range(1, 11)], registry=metrics)
    backlog = _Backlog(max_queue)
    Gauge("halu_queue", "Requests in hand", registry=metrics).set_function(lambda: backlog.queued)

    @api.middleware("http")
    async def admit(request: Request, proceed: Any) -> Response:
        """Refuse a request without the token or, if there is no token, one that a web page may have sent."""
        if token is None:
            # A web page can send to loopback, or point a name of its own at it.
            origin = request.headers.get("origin", f"//{request.url.netloc}").partition("//")[2]
            if request.url.hostname not in LOOPBACK_NAMES or origin != request.url.netloc:
                return JSONResponse(
                    {"detail": "Without a token, this server answers this machine only. Start it with HALU_TOKEN set."},
                    403,
                )
        elif request.scope["path"] not in OPEN_PATHS:
            sent = request.headers.get("authorization", "").encode()
            if not hmac.compare_digest(sent, f"Bearer {token}".encode()):
                return JSONResponse(
                    {"detail": "The token is missing or wrong. Send the header Authorization: Bearer <token>."}, 401
                )
        return await proceed(request)

    async def handle(request: Request, action: str) -> dict[str, Any]:
        """Read one request, wait for its answer, and record its status and time in the metrics."""
        start, status = time.monotonic(), 500
        try:
            backlog.check_room()
            entry = _parse(await _receive(request, backlog), request.headers.get("content-type", ""))
            backlog.check_room()
            backlog.queued += 1
            try:
                result = await answer(action, entry)
            finally:
                backlog.queued -= 1
            if "error" in result:
                raise HTTPException(422, result["error"])
            if result["risk"] is not None:
                risks.observe(result["risk"])
            status = 200
            return result
        except HTTPException as refusal:
            status = refusal.status_code
            raise
        finally:
            seconds.labels(action, status).observe(time.monotonic() - start)

    @api.post("/score", openapi_extra=BODY)
    async def score(request: Request) -> dict[str, Any]:
        """Return the calibrated risk of one input, which is JSON or an image file as the whole body."""
        return await handle(request, "score")

    @api.post("/generate", openapi_extra=BODY)
    async def generate(request: Request, on_risk: Literal["abstain", "mark", "rewrite"] = "abstain") -> dict[str, Any]:
        """Return the model's output with its risk. `output` is null where it is withheld."""
        return await handle(request, on_risk)

    @api.get("/health")
    async def health() -> dict[str, Any]:
        """Return the detector's name and threshold, or status 503 while a request would be refused."""
        backlog.check_room()
        return {"status": "ok", **about}

    @api.get("/metrics")
    async def read_metrics() -> Response:
        """Return the server's metrics in Prometheus's text format."""
        return Response(generate_latest(metrics), media_type=CONTENT_TYPE_LATEST)

    return api


async def _receive(request: Request, backlog: _Backlog) -> bytes:
    """Read a request's body, within the limits on its size and its time."""
    too_large = HTTPException(413, f"The body is over the limit of {MAX_BODY_BYTES >> 20} MiB. Send a smaller one.")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    content = bytearray()
    try:
        async with asyncio.timeout(UPLOAD_SECONDS), asyncio.timeout(STALL_SECONDS) as stall:
            async for chunk in request.stream():
                if chunk:
                    backlog.check_room()
                content += chunk
                backlog.arriving_bytes += len(chunk)
                if len(content) > MAX_BODY_BYTES:
                    raise too_large
                stall.reschedule(asyncio.get_running_loop().time() + STALL_SECONDS)
    except TimeoutError:
        late = f"The body paused for {STALL_SECONDS} seconds, or took over {UPLOAD_SECONDS}. Send it again."
        raise HTTPException(408, late, {"Connection": "close"}) from None
    except ClientDisconnect:
        raise HTTPException(400, "The client left before it had sent the whole body.") from None
    finally:
        backlog.arriving_bytes -= len(content)
    return bytes(content)


def _parse(content: bytes, content_type: str) -> dict[str, Any]:
    """Turn a request's body, which is JSON or an image file, into an input for the guard."""
    if not content.lstrip().startswith(b"{") and "json" not in content_type:
        return {"image": content}
    try:
        entry = Body.model_validate_json(content).model_dump(exclude_none=True)
        return entry | ({"image": base64.b64decode(entry["image"], validate=True)} if "image" in entry else {})
    except ValidationError as error:
        problem = error.errors()[0]
        raise HTTPException(422, f"{'.'.join(map(str, problem['loc'])) or 'body'}: {problem['msg']}") from None
    except (binascii.Error, ValueError):
        raise HTTPException(422, "The image must be the file's bytes in base64, not a path or a URL.") from None
