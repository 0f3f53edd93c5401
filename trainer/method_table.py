"""The built-in methods. This needs no torch, so reports and the help can read it."""

from typing import NamedTuple

PROBE = "probe"


class BuiltIn(NamedTuple):
    title: str  # as papers spell it
    path: str  # of its class, within `trainer.methods`


# Tables have the baselines in this order.
METHODS = {
    "dccl": BuiltIn("DCCL", "dccl:Dccl"),
    "dccl-paper": BuiltIn("DCCL as printed", "dccl_paper:DcclPaper"),
    PROBE: BuiltIn("Linear probe", "probe:Probe"),
    "erm": BuiltIn("ERM", "erm:Erm"),
    "irm": BuiltIn("IRM", "baselines.irm:Irm"),
    "vrex": BuiltIn("VREx", "baselines.vrex:Vrex"),
    "groupdro": BuiltIn("GroupDRO", "baselines.groupdro:GroupDro"),
    "mixup": BuiltIn("Mixup", "baselines.mixup:Mixup"),
    "mldg": BuiltIn("MLDG", "baselines.mldg:Mldg"),
    "fish": BuiltIn("Fish", "baselines.fish:Fish"),
    "mmd": BuiltIn("MMD", "baselines.mmd:Mmd"),
    "coral": BuiltIn("CORAL", "baselines.coral:Coral"),
    "dann": BuiltIn("DANN", "baselines.dann:Dann"),
    "cdann": BuiltIn("CDANN", "baselines.cdann:Cdann"),
    "mtl": BuiltIn("MTL", "baselines.mtl:Mtl"),
    "sagnet": BuiltIn("SagNet", "baselines.sagnet:SagNet"),
    "arm": BuiltIn("ARM", "baselines.arm:Arm"),
    "rsc": BuiltIn("RSC", "baselines.rsc:Rsc"),
    "selfreg": BuiltIn("SelfReg", "baselines.selfreg:SelfReg"),
    "mixstyle": BuiltIn("MixStyle", "baselines.mixstyle:MixStyle"),
    "er": BuiltIn("ER", "baselines.er:EntropyRegularization"),
    "padain": BuiltIn("pAdaIN", "baselines.padain:PermutedAdaIn"),
    "eisnet": BuiltIn("EISNet", "baselines.eisnet:EisNet"),
    "dmg": BuiltIn("DMG", "baselines.dmg:Dmg"),
    "metareg": BuiltIn("MetaReg", "baselines.metareg:MetaReg"),
    "dson": BuiltIn("DSON", "baselines.dson:Dson"),
    "comen": BuiltIn("COMEN", "baselines.comen:Comen"),
    "erm++": BuiltIn("ERM++", "baselines.erm_plus_plus:ErmPlusPlus"),
    "swad": BuiltIn("SWAD", "erm:Swad"),
    "pcl": BuiltIn("PCL", "pcl:Pcl"),
    "miro": BuiltIn("MIRO", "miro:Miro"),
    "self-contrast": BuiltIn("Self-contrast", "self_contrast:SelfContrast"),
    "moco": BuiltIn("MoCo", "variants.moco:Moco"),
    "byol": BuiltIn("BYOL", "variants.byol:Byol"),
    "swav": BuiltIn("SwAV", "variants.swav:Swav"),
    "hfvae": BuiltIn("HFVAE", "variants.hfvae:Hfvae"),
    "introvae": BuiltIn("IntroVAE", "variants.introvae:IntroVae"),
}
