"""Methods, a file each, and what it takes to write one. `trainer` passes these names on."""

from featcache.settings import setting as option
from trainer.methods.base import Batch, Encode, Method, Needs, Sizes
from trainer.methods.dccl import Dccl
from trainer.methods.dccl_paper import DcclPaper
from trainer.methods.erm import Erm, Swad
from trainer.methods.heads import projection_head
from trainer.methods.miro import Miro
from trainer.methods.optimizers import Optimizers
from trainer.methods.pcl import Pcl
from trainer.methods.self_contrast import SelfContrast
from trainer.recipe import Recipe

__all__ = [
    "Batch",
    "Dccl",
    "DcclPaper",
    "Encode",
    "Erm",
    "Method",
    "Miro",
    "Needs",
    "Optimizers",
    "Pcl",
    "Recipe",
    "SelfContrast",
    "Sizes",
    "Swad",
    "option",
    "projection_head",
]
