"""The routes."""

import asyncio
import concurrent.futures
import re
import time
from collections.abc import Callable
from typing import Any

import prometheus_client as prometheus
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

from nybble import _core
from nybble._errors import Error
from nybble._server.answer import Service, StreamedAnswer, WholeAnswer
from nybble._server.choices import Plan
from nybble._server.errors import Refusal
from nybble._server.guard import Access, Guard
from nybble._server.plans import plan_chat, plan_completion
from nybble._server.protocol import Body, ChatBody, CompletionBody

_PLANNERS = 4  # Threads that render and tokenize prompts.
_UNION_MEMBER = re.compile(r"\[|\bstr$")  # As pydantic names one in a path.


def _invalid(error: RequestValidationError) -> Refusal:
    # Each member of a union reports, and the one that got furthest is the one that was meant.
    problem = max(error.errors(), key=lambda each: len(each["loc"]))
    path = problem["loc"][1:]
    if not path or problem["type"] == "json_invalid":
        return Refusal(400, f"the body must be an object in JSON: {problem['msg']}")
    place = ".".join(str(part)[:100] for part in path if not _UNION_MEMBER.search(str(part)))
    parameter = str(path[0])[:100]
    if problem["type"] == "extra_forbidden":
        return Refusal(400, f"{place} is not supported", parameter, "unsupported_parameter")
    return Refusal(400, f"{place}: {problem['msg']}", parameter)


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, RequestValidationError):
        return _invalid(error).response
    if isinstance(error, HTTPException):
        response = Refusal(error.status_code, error.detail).response
        response.headers.update(error.headers or {})
        return response
    return Refusal.of(error).response


def create_app(service: Service, access: Access, takes_any_name: bool) -> FastAPI:
    app = FastAPI(title="Nybble", version=_core.version, docs_url=None, redoc_url=None)
    for kind in (RequestValidationError, HTTPException, Refusal, Error):
        app.add_exception_handler(kind, _refuse)
    app.add_middleware(
        Guard, access=access, metrics=service.metrics, most_requests=service.most_requests
    )
    if access.origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=list(access.origins),
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
        )
    engine = service.stepper.engine
    planners = concurrent.futures.ThreadPoolExecutor(_PLANNERS)
    description = {
        "id": service.name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "nybble",
        "max_model_len": engine.context,
    }

    def check_name(name: str) -> None:
        if name and name != service.name and not takes_any_name:
            raise Refusal(404, f"the model here is {service.name}", "model", "model_not_found")

    def check_health() -> None:
        if failure := service.stepper.failure:
            raise Refusal(503, str(failure))

    async def answer(body: Body, make_plan: Callable[[], Plan]) -> Response:
        started = time.monotonic()
        check_name(body.model)
        check_health()
        plan = await asyncio.get_running_loop().run_in_executor(planners, make_plan)
        return (StreamedAnswer if body.stream else WholeAnswer)(service, body, plan, started)

    @app.post("/v1/chat/completions")
    async def chat(body: ChatBody, request: Request) -> Response:
        given = await request.json()
        return await answer(body, lambda: plan_chat(engine, body, given))

    @app.post("/v1/completions")
    async def complete(body: CompletionBody) -> Response:
        return await answer(body, lambda: plan_completion(engine, body))

    @app.get("/v1/models")
    async def models() -> dict[str, Any]:
        return {"object": "list", "data": [description]}

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> dict[str, Any]:
        check_name(name)
        return description

    @app.get("/health")
    async def health() -> dict[str, str]:
        check_health()
        return {"status": "ok"}

    @app.get("/metrics")
    async def metrics() -> Response:
        text = prometheus.generate_latest(service.metrics.registry)
        return Response(text, media_type=prometheus.CONTENT_TYPE_LATEST)

    return app
