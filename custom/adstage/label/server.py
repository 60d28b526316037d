"""``adstage label``: MONAI Label's own server, on loopback, with only the routes that the app needs."""

import json
import os
import socket
import tempfile
from collections.abc import Awaitable, Callable
from importlib.util import find_spec
from typing import Any

from adstage.errors import InputError, one_line
from adstage.files import PathLike, as_path, resource
from adstage.model.store import open_model
from adstage.notes import say

HOST = "127.0.0.1"
ROUTES = ("info", "infer", "train", "activelearning", "datastore", "session")


def _guarded(port: int) -> Any:
    from fastapi.responses import JSONResponse
    from monailabel.app import app
    from monailabel.interfaces.exception import MONAILabelException

    hosts = {f"{name}:{port}" for name in (HOST, "localhost")}

    @app.middleware("http")
    async def guard(request: Any, call_next: Callable[[Any], Awaitable[Any]]) -> Any:
        """A web page can reach loopback through the user's browser, so foreign origins and host names are refused."""
        host, origin = request.headers.get("host"), request.headers.get("origin")
        if host not in hosts or origin not in (None, f"http://{host}"):
            return JSONResponse({"detail": "Only local clients are served."}, 403)
        parts = request.url.path.strip("/").split("/")
        if parts[0] not in ROUTES or parts[1:2] in (["wsi"], ["wsi_v2"], ["dataset"]):
            return JSONResponse({"detail": "adstage does not serve this route."}, 404)
        if request.query_params.get("output") == "image" and parts[-1] == "stage":
            return JSONResponse({"detail": "The stage task returns no image; use stage_map."}, 400)
        if parts[0] == "train" and "bundle_path" in (await request.body()).decode("unicode_escape", "replace"):
            return JSONResponse({"detail": "Training takes no bundle_path; it uses the served model."}, 400)
        return await call_next(request)

    def refuse(_request: Any, error: Any) -> JSONResponse:
        return JSONResponse({"detail": getattr(error, "msg", None) or one_line(error)}, 400)

    for kind in (InputError, MONAILabelException, json.JSONDecodeError):
        app.add_exception_handler(kind, refuse)
    return app


def serve(
    *, studies: PathLike, run_dir: PathLike | None = None, port: int = 8000, space: str = "native", trust: str = ""
) -> None:
    if find_spec("monailabel") is None:
        raise InputError("MONAI Label is not installed. Run `make label`; docs/monai-label.md has the pip commands.")
    folder, model = as_path(studies).resolve(), open_model(run_dir, trust)
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder.")
    model.load()
    try:
        listener = socket.create_server((HOST, port))
    except (OSError, OverflowError) as error:
        raise InputError(f"Port {port} cannot be used: {one_line(error)} Choose another with --port.") from error
    import uvicorn

    with listener, tempfile.TemporaryDirectory(prefix="adstage-label-") as uploads:
        tempfile.tempdir = uploads  # MONAI Label saves uploads there, and the app reads nowhere else outside studies
        conf = {"run_dir": str(model.folder), "space": space, "uploads": uploads, "trust": trust}
        os.environ.setdefault("PYTHONPATH", "")  # MONAI Label's training process fails without it
        os.environ.update(
            MONAI_LABEL_APP_DIR=str(resource("bundle", "label_app")),
            MONAI_LABEL_STUDIES=str(folder),
            MONAI_LABEL_APP_CONF=json.dumps(conf),
            MONAI_LABEL_CORS_ORIGINS=json.dumps([f"http://{HOST}:{port}"]),
            MONAI_LABEL_SESSION_PATH=os.path.join(uploads, "sessions"),
            MONAI_LABEL_AUTO_UPDATE_SCORING="false",
        )
        app = _guarded(port)
        del os.environ["MONAI_LABEL_CORS_ORIGINS"]  # the training process fails on it
        from monailabel.interfaces.utils.app import app_instance
        from pydantic import ValidationError

        try:
            app_instance()  # here a bad cohort.csv ends in one line; inside the server it would be a traceback
        except (ValidationError, json.JSONDecodeError) as error:
            raise InputError(f"{folder / 'datastore_v2.json'} is not MONAI Label's. Move it out of the way.") from error
        say(f"Serving {model.name} for {folder} at http://{HOST}:{port}")
        uvicorn.Server(uvicorn.Config(app, log_level="warning")).run(sockets=[listener])
