"""The page's server. It listens on 127.0.0.1, and takes requests only from its own page."""

import secrets
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any, Literal

from flask import Flask, Response, abort, render_template, request
from pydantic import BaseModel, ValidationError
from werkzeug.exceptions import HTTPException
from werkzeug.serving import BaseWSGIServer, WSGIRequestHandler, make_server

from irlkit.comparing.answers import Pair, Stretch
from irlkit.comparing.clips import Clips
from irlkit.comparing.session import Session
from irlkit.digests import digest_of
from irlkit.errors import IrlkitError, describe_error

HOST = "127.0.0.1"
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; base-uri 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


class Answer(BaseModel):
    pair: Pair
    answer: Literal["a", "b", "tie", "skip"]


def make_app(session: Session, clips: Clips, goal: int) -> Flask:
    app, token = Flask(__name__), secrets.token_urlsafe()
    # Checking the host stops a site whose own name has been pointed at this machine from reading the token.
    app.config.update(TRUSTED_HOSTS=[HOST, "localhost"], MAX_CONTENT_LENGTH=1000)

    def checked(stretch: Stretch) -> Stretch:
        episode, start, length = stretch
        lengths = session.demos.lengths
        if not (0 <= episode < len(lengths) and 0 <= start < start + length <= lengths[episode]):
            abort(400, "There is no such clip.")
        return stretch

    def posted() -> tuple[Pair, str]:
        given = Answer.model_validate_json(request.get_data())
        a, b = map(checked, given.pair)
        are_whole = all(each.length == session.demos.lengths[each.episode] for each in (a, b))
        if a == b or not (a.length == b.length or are_whole):
            abort(400, "There is no such pair.")
        return (a, b), given.answer

    @app.before_request
    def only_from_the_page() -> None:
        own = f"http://{request.host}"
        if request.headers.get("Origin", own if request.method == "GET" else None) != own:
            abort(403, "Only this server's own page may use it.")
        given = request.headers.get("X-Token", "")
        if request.path.startswith("/api/") and not secrets.compare_digest(given.encode(), token.encode()):
            abort(403, "irlkit compare has been restarted since this page was opened. Reload the page.")

    @app.after_request
    def with_headers(response: Response) -> Response:
        response.headers.update(_HEADERS)
        return response

    @app.errorhandler(HTTPException)
    def refused(error: HTTPException) -> tuple[dict[str, Any], int]:
        return {"error": error.description}, error.code or 400

    @app.errorhandler(ValidationError)
    def malformed(error: ValidationError) -> tuple[dict[str, Any], int]:
        return {"error": "That is not an answer."}, 400

    @app.errorhandler(OSError)
    @app.errorhandler(IrlkitError)
    def failed(error: Exception) -> tuple[dict[str, Any], int]:
        return {"error": describe_error(error)}, 500

    @app.get("/")
    def page() -> str:
        settings = {"token": token, "goal": goal, "rate": clips.rate, "alwaysPlots": clips.always_plots}
        settings["table"] = digest_of(bytes(session.file.path.resolve()))
        return render_template(
            "page.html", settings=settings, out=session.file.path.name, has_reward=session.reward is not None
        )

    @app.get("/api/question")
    def question() -> dict[str, Any]:
        return asdict(session.question())

    @app.get("/api/clip/<int:episode>/<int:start>/<int:length>")
    def clip(episode: int, start: int, length: int) -> dict[str, Any]:
        return clips.of(checked(Stretch(episode, start, length)))

    @app.post("/api/answer")
    def answer() -> dict[str, Any]:
        session.answer(*posted())
        return {}

    @app.post("/api/undo")
    def undo() -> dict[str, Any]:
        session.undo(*posted())
        return {}

    return app


class _QuietHandler(WSGIRequestHandler):
    def log_request(self, *_: Any, **__: Any) -> None:
        pass


@contextmanager
def listening(app: Flask, port: int) -> Iterator[BaseWSGIServer]:
    try:
        bound = socket.create_server((HOST, port))  # Werkzeug would end the process if the port were taken.
    except OSError as error:
        raise IrlkitError(
            f"Cannot listen on port {port}: {error.strerror}. Choose another with --port."
        ) from None
    with (
        bound,
        make_server(HOST, port, app, True, request_handler=_QuietHandler, fd=bound.fileno()) as server,
    ):
        yield server
