"""The script's command line."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from benchmarks.gpu.pieces import were_sent
from benchmarks.gpu.wheels import ROOT, WHEELS

PIECES, WORK = ROOT / ".pieces", ROOT / ".gpu-work"
STAGES = {
    "tests": "the tests that need CUDA",
    "eager": "the step, beside the live step, the plain one and the floor",
    "paper": "the paper's runs on PACS, side by side; it resumes",
    "compiled": "the step under torch.compile",
    "graphs": "the step as CUDA graphs",
    "profile": "where a step's time goes, eager and compiled",
    "build": "a cache build, beside the bare frozen pass",
    "run": "a run of the protocol's length, with its peak memory",
    "ratio": "a short run, beside the plain program's",
}
LONGEST_STAGE_SECONDS = 470
_SIZES = {
    "--images": (9991, "in the dataset, as in PACS"),
    "--image-size": (224, "in pixels"),
    "--batch-size": (32, "images of each domain"),
    "--steps": (5000, "of `paper` and `run`"),
    "--ratio-steps": (500, "of both runs of `ratio`"),
    "--eval-every": (100, "steps between validations"),
    "--rounds": (5, "of timing a step"),
}


def parse(words: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="benchmarks/gpu.sh",
        description="Tests and times the CUDA path. The stages, in the order in which they run:\n\n"
        + "\n".join(f"  {name:10}{about}" for name, about in STAGES.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("stages", nargs="*", metavar="STAGE", help="default: all; `paper` only if PACS is there")
    add("--out", type=Path, required=True, help="the folder for the figures and the log")
    add(
        "--limit",
        type=_positive,
        default=LONGEST_STAGE_SECONDS,
        help="seconds a stage, but `paper`",
    )
    add("--within", type=_positive, help="seconds for the whole command")
    add("--wheels", type=Path, default=WHEELS, help="the folder that `make wheels` filled")
    add("--pieces", type=Path, default=PIECES, help="the folder that `make pieces` filled")
    add("--work", type=Path, default=WORK, help="where the pieces unpack, and `paper` keeps all")
    add("--dataset", type=Path, help="a folder of images, not the pieces' or synthetic ones")
    add("--test-domain", action="append", help="for `paper`; it may be repeated (all)")
    add("--gt-view", choices=("same", "other"), help="for `paper`")
    add("--backbone", default="resnet50", help="a timm ResNet")
    add("--weights", type=Path, help="a file of its weights, not the pieces' or random ones")
    add("--device", default="cuda")
    add("--precision", default="auto")
    add("--compile", action=argparse.BooleanOptionalAction, help="for `paper`, `run` and `ratio`")
    add("--cuda-graphs", action="store_true", help="for those, and `profile`")
    for flag, (default, about) in _SIZES.items():
        add(flag, type=_positive, default=default, metavar="N", help=f"{about} ({default})")

    options = parser.parse_intermixed_args(words)
    if unknown := [name for name in options.stages if name not in STAGES]:
        parser.error(f"there is no stage {unknown[0]!r}. The stages are {', '.join(STAGES)}.")
    if options.limit > LONGEST_STAGE_SECONDS:
        parser.error(f"--limit is at most {LONGEST_STAGE_SECONDS}.")
    has_pacs = options.dataset or were_sent(options.pieces)
    wanted = options.stages or [name for name in STAGES if has_pacs or name != "paper"]
    options.stages = [name for name in STAGES if name in wanted]
    return options


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number above 0, not {text!r}")
    return int(text)
