from pathlib import Path

from trainer.models.loader import load_model
from trainer.models.settings import UseSettings


def load(folder):
    return load_model(Path(folder), UseSettings(device="cpu"))
