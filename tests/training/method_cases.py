"""For each built-in method, what brings all of its state into play within four steps."""

from trainer.method_table import METHODS

_OPTIONS = {
    "irm": {"anneal_steps": 1},
    "vrex": {"anneal_steps": 2},
    "dann": {"turns": 2, "d_dropout": 0.5, "d_width": 8},
    "cdann": {"gradient_penalty": 1, "d_lr": 0.01, "d_width": 8},
    "mtl": {"ema": 0.5},
    "mixstyle": {"probability": 0.9},
    "padain": {"probability": 0.5},
    "eisnet": {"queue": 10, "whole": 0.5, "momentum": 0.5},
    "metareg": {"meta_steps": 3, "meta_lr": 1, "inner_lr": 0.1},
    "comen": {"discovery_steps": 3},
    "moco": {"queue": 10, "momentum": 0.5},
    "byol": {"momentum": 0.5},
    "swav": {"frozen_steps": 1, "prototypes": 4},
    "erm++": {"warm_start": 1, "average_from": 1},
}
# The probe takes no steps.
CASES = {name: _OPTIONS.get(name, {}) for name in METHODS if name != "probe"}


def as_toml(options):
    return "".join(f"{name} = {value}\n" for name, value in options.items())
