"""The MONAI Label app."""

from pathlib import Path
from typing import Any

from monailabel.interfaces.app import MONAILabelApp
from monailabel.tasks.activelearning.first import First
from monailabel.tasks.activelearning.random import Random

from adstage import __version__
from adstage.errors import InputError
from adstage.label.studies import Studies
from adstage.label.tasks import Anatomy, FineTune, MostUncertain, Stage, StageMap
from adstage.model.store import open_model


class AdstageApp(MONAILabelApp):
    def __init__(self, app_dir: str, studies: str, conf: dict[str, str]) -> None:
        self.model = open_model(conf["run_dir"], conf.get("trust"))
        description = f"{self.model.name}. For research only; not a diagnosis."
        super().__init__(app_dir, studies, conf, "adstage", description, __version__, self.model.recipe.classes)

    def init_datastore(self) -> Studies:
        studies = Studies(Path(self.studies), self.model.recipe.classes, self.conf["space"], Path(self.conf["uploads"]))
        studies.described()
        return studies

    def init_infers(self) -> dict[str, Any]:
        tasks = {"stage": Stage} | ({"stage_map": StageMap} if self.model.recipe.layout.affine else {})
        staging = {name: task(self.model, self.datastore()) for name, task in tasks.items()}
        return staging | {"anatomy": Anatomy(self.datastore())}

    def init_trainers(self) -> dict[str, Any]:
        return {"stage": FineTune(self.model, Path(self.studies))}

    def init_strategies(self) -> dict[str, Any]:
        return {"uncertainty": MostUncertain(self.model), "random": Random(), "first": First()}

    def on_init_complete(self) -> None:
        """Start none of the base class's background jobs: one of their threads would outlive Ctrl-C."""

    def infer(self, request: dict[str, Any], datastore: Any = None) -> dict[str, Any]:
        """As the base class, but the datastore alone decides which file an image is."""
        if (task := self._infers.get(request.get("model"))) is None:
            raise InputError(f"There is no model {request.get('model')!r}; choose {' or '.join(self._infers)}.")
        file, result = task(request)
        return {"label": file, "tag": "original", "file": file, "params": result}
