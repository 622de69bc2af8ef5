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
"""From an action (`score`, or what to do on risk) and an input, to its result."""


class Body(BaseModel):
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
class _Load:
    """What the server holds. An upload takes no place in the queue, so slow clients cannot keep others out."""

    max_queue: int
    queued: int = 0
    arriving_bytes: int = 0

    def check_room(self) -> None:
        if self.queued >= self.max_queue:
            raise HTTPException(503, f"the queue of {self.max_queue} requests is full", {"Retry-After": "1"})
        if self.arriving_bytes >= self.max_queue * MAX_BODY_BYTES:
            raise HTTPException(503, "too many uploads are under way", {"Retry-After": "1"})


def build_api(answer: Answer, about: dict[str, Any], token: str | None, max_queue: int) -> FastAPI:
    api = FastAPI(title="halu", version=__version__, redoc_url=None)
    metrics = CollectorRegistry()
    seconds = Histogram("halu_request_seconds", "Requests and their time", ["action", "status"], registry=metrics)
    risks = Histogram("halu_risk", "Risks given", buckets=[step / 10 for step in range(1, 11)], registry=metrics)
    load = _Load(max_queue)
    Gauge("halu_queue", "Requests in hand", registry=metrics).set_function(lambda: load.queued)

    @api.middleware("http")
    async def admit(request: Request, proceed: Any) -> Response:
        if token is None:
            # A web page can send to loopback, or point a name of its own at it.
            origin = request.headers.get("origin", f"//{request.url.netloc}").partition("//")[2]
            if request.url.hostname not in LOOPBACK_NAMES or origin != request.url.netloc:
                return JSONResponse({"detail": "without a token, this server answers this machine only"}, 403)
        elif request.scope["path"] not in OPEN_PATHS:
            sent = request.headers.get("authorization", "").encode()
            if not hmac.compare_digest(sent, f"Bearer {token}".encode()):
                return JSONResponse({"detail": "send the header Authorization: Bearer <token>"}, 401)
        return await proceed(request)

    async def handle(request: Request, action: str) -> dict[str, Any]:
        start, status = time.monotonic(), 500
        try:
            load.check_room()
            entry = _parse(await _receive(request, load), request.headers.get("content-type", ""))
            load.check_room()
            load.queued += 1
            try:
                result = await answer(action, entry)
            finally:
                load.queued -= 1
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
        """The calibrated risk of one input: JSON, or an image file as the whole body."""
        return await handle(request, "score")

    @api.post("/generate", openapi_extra=BODY)
    async def generate(request: Request, on_risk: Literal["abstain", "mark", "rewrite"] = "abstain") -> dict[str, Any]:
        """The model's output with its risk. `output` is null where it abstains."""
        return await handle(request, on_risk)

    @api.get("/health")
    async def health() -> dict[str, Any]:
        """The detector's name and threshold, or 503 while a request would be refused."""
        load.check_room()
        return {"status": "ok", **about}

    @api.get("/metrics")
    async def read_metrics() -> Response:
        return Response(generate_latest(metrics), media_type=CONTENT_TYPE_LATEST)

    return api


async def _receive(request: Request, load: _Load) -> bytes:
    """Read a request's body, within the limits on its size and its time."""
    too_large = HTTPException(413, f"the body is over the limit of {MAX_BODY_BYTES >> 20} MiB")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    content = bytearray()
    try:
        async with asyncio.timeout(UPLOAD_SECONDS), asyncio.timeout(STALL_SECONDS) as stall:
            async for chunk in request.stream():
                if chunk:
                    load.check_room()
                content += chunk
                load.arriving_bytes += len(chunk)
                if len(content) > MAX_BODY_BYTES:
                    raise too_large
                stall.reschedule(asyncio.get_running_loop().time() + STALL_SECONDS)
    except TimeoutError:
        late = f"the body paused for {STALL_SECONDS} seconds, or took over {UPLOAD_SECONDS}. Send it again"
        raise HTTPException(408, late, {"Connection": "close"}) from None
    except ClientDisconnect:
        raise HTTPException(400, "the client left before it had sent the whole body") from None
    finally:
        load.arriving_bytes -= len(content)
    return bytes(content)


def _parse(content: bytes, content_type: str) -> dict[str, Any]:
    if not content.lstrip().startswith(b"{") and "json" not in content_type:
        return {"image": content}
    try:
        entry = Body.model_validate_json(content).model_dump(exclude_none=True)
        return entry | ({"image": base64.b64decode(entry["image"], validate=True)} if "image" in entry else {})
    except ValidationError as error:
        problem = error.errors()[0]
        raise HTTPException(422, f"{'.'.join(map(str, problem['loc'])) or 'body'}: {problem['msg']}") from None
    except (binascii.Error, ValueError):
        raise HTTPException(422, "image must be the file's bytes in base64, not a path or a URL") from None
