"""`init_from`: a new run that starts from another run's weights."""

from pathlib import Path

from longlag.config import Config
from longlag.errors import LonglagError
from longlag.registry import make_task
from longlag.runs.directory import RunDirectory
from longlag.training.saved import load_run
from longlag.training.setup import Setup, set_up


def source_of(init_from: str) -> tuple[Path, str | Path]:
    """The run's directory, and which of its checkpoints is meant."""
    path = Path(init_from).expanduser()
    return (path.absolute().parents[1], path) if path.suffix == ".ckpt" else (path, "best")


def set_up_from_run(config: Config, directory: RunDirectory) -> Setup:
    """As `set_up`, with the other run's weights, and with the vocabulary or scaling that they go with."""
    assert config.init_from
    task = make_task(config.task.name, **config.task.options)
    if directory.checkpoint("last").exists():  # resuming needs nothing of the other run, which may be gone
        task.fitted = directory.read_json("task.json")["fitted"]
        return set_up(config, task)
    source = load_run(*source_of(config.init_from))
    if source.config["task"]["name"] == config.task.name:
        task.fitted = source.task.fitted
    elif task.fitted != source.task.fitted:
        raise LonglagError(
            f"init_from={config.init_from} was trained on task {source.config['task']['name']!r}, whose "
            f"inputs and outputs are coded in another way than those of {config.task.name!r}."
        )
    setup = set_up(config, task)
    theirs, ours = (
        {name: list(weight.shape) for name, weight in model.state_dict().items()}
        for model in (source.model, setup.model)
    )
    for name in ours | theirs:
        if theirs.get(name) != ours.get(name):
            raise LonglagError(
                f"init_from={config.init_from} holds another model: {name} is {theirs.get(name, 'absent')} "
                f"there and {ours.get(name, 'absent')} here. Set the same cell and sizes."
            )
    setup.model.load_state_dict(source.model.state_dict())
    return setup
