"""Train a network in a stock MONAI bundle. It has a process of its own, so nothing of adstage's tuning reaches it."""

import sys
import time
from pathlib import Path

import torch
from ignite.engine import Events
from monai.bundle.workflows import ConfigWorkflow

if __name__ == "__main__":
    folder = Path(sys.argv[1])
    given, begun = torch.load(folder / "given.pt", weights_only=False), []
    given |= {"output_dir": str(folder), "save_execute_config": False}
    stock = ConfigWorkflow(str(Path(__file__).with_suffix(".json")), [], False, tracking="mlflow", **given)
    stock.initialize()
    trainer = stock.parser.get_parsed_content("train::trainer")
    trainer.add_event_handler(Events.STARTED, lambda: begun.append(time.perf_counter()))  # after its store is made
    trainer.run()
    print(trainer.state.iteration * given["batch_size"] / (time.perf_counter() - begun[0]))
    torch.save(given["network"].state_dict(), folder / "stock.pt")
