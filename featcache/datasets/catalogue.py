"""The known benchmarks: what each holds, and where it comes from."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

DIGITS = "Digits"
DIGITS_DOMAINS = ("handwritten", "outlined", "photographs", "printed")
DIGITS_A_CLASS = 60  # in each domain


@dataclass(frozen=True)
class RemoteFile:
    """A file to fetch: an address, or a path inside a hub repository."""

    address: str
    checksum: str | None = None  # "algorithm:hex"
    size: int | None = None  # in bytes, for progress where the server does not say


@dataclass(frozen=True)
class Archives:
    """Tar or zip archives that unpack to one of the layouts."""

    files: tuple[RemoteFile, ...]

    def __str__(self) -> str:
        return " and ".join(file.address for file in self.files)


@dataclass(frozen=True)
class HubDataset:
    """Parquet files of images on the Hugging Face hub; with no `files`, all that it has."""

    repository: str
    revision: str
    files: tuple[RemoteFile, ...] = ()

    def __str__(self) -> str:
        return f"https://huggingface.co/datasets/{self.repository}"


@dataclass(frozen=True, kw_only=True)
class Benchmark:
    name: str
    images: int
    domains: int
    classes: int
    folders: tuple[str, ...]  # its folder's usual names; a download takes the first
    layouts: tuple[str, ...]
    licence: str
    source: Archives | HubDataset
    counts: Mapping[str, int] = field(default_factory=dict)  # images by domain
    later_images: int | None = None  # the size of a later edition, which is accepted as well
    surplus_hint: str = ""
    domain_aliases: Mapping[str, str] = field(default_factory=dict)
    class_names: tuple[str, ...] = ()  # where the domains' names alone could be a coincidence
    metric: Literal["accuracy", "macro_f1"] = "accuracy"
    pooled_batches: bool = False  # too many domains to draw a share of the batch from each
    cached: tuple[int, int] = (4, 3)  # the views and the probes that a cache stores by default


_CLASS_FOLDERS = "<domain>/<class>/<image>"
_CAMERA_TRAPS = "https://storage.googleapis.com/public-datasets-lila/caltechcameratraps"
_CODALAB = "https://worksheets.codalab.org/rest/bundles/{}/contents/blob/"

_BENCHMARKS = (
    Benchmark(
        name="PACS",
        images=9_991,
        domains=4,
        classes=7,
        counts={"art_painting": 2_048, "cartoon": 2_344, "photo": 1_670, "sketch": 3_929},
        class_names=("dog", "elephant", "giraffe", "guitar", "horse", "house", "person"),
        folders=("PACS", "kfold"),
        layouts=(_CLASS_FOLDERS,),
        licence="none stated",
        source=HubDataset(
            "flwrlabs/pacs",
            "394113073258ead631f617d2e13bb377c0715c4b",
            (
                RemoteFile(
                    "data/train-00000-of-00001.parquet",
                    "sha256:4fc041ee92eec6043fe6e2859e8bdd138e5f958bc621afd153879812cbe65ff5",
                ),
            ),
        ),
    ),
    Benchmark(
        name="VLCS",
        images=10_729,
        domains=4,
        classes=5,
        counts={"Caltech101": 1_415, "LabelMe": 2_656, "SUN09": 3_282, "VOC2007": 3_376},
        domain_aliases={"CALTECH": "Caltech101", "PASCAL": "VOC2007", "SUN": "SUN09"},
        class_names=("bird", "car", "chair", "dog", "person"),
        folders=("VLCS",),
        layouts=(_CLASS_FOLDERS, "<domain>/<full|test>/<0..4>/<image>"),
        licence="none stated",
        source=Archives(
            (
                RemoteFile(
                    "https://drive.usercontent.google.com/download"
                    "?id=1skwblH1_okBwxWxmRsp9_qi15hyPpxg8&export=download&confirm=t",
                    "md5:8870171eba660927d9668f4e515928e4",
                ),
            )
        ),
    ),
    Benchmark(
        name="OfficeHome",
        images=15_588,
        domains=4,
        classes=65,
        counts={"Art": 2_427, "Clipart": 4_365, "Product": 4_439, "Real World": 4_357},
        folders=("office_home", "OfficeHomeDataset_10072016", "office_home_dg"),
        layouts=(_CLASS_FOLDERS, "<domain>/<train|val>/<class>/<image>"),
        licence="non-commercial research",
        source=HubDataset(
            "flwrlabs/office-home",
            "d430d44779e929b335be368ab3456484e5de36bb",
            tuple(RemoteFile(f"data/train-0000{part}-of-00003.parquet") for part in range(3)),
        ),
    ),
    Benchmark(
        name="TerraIncognita",
        images=24_788,
        domains=4,
        classes=10,
        counts={
            "location_100": 4_879,
            "location_38": 9_767,
            "location_43": 4_020,
            "location_46": 6_122,
        },
        later_images=24_330,
        class_names=(
            *("bird", "bobcat", "cat", "coyote", "dog"),
            *("empty", "opossum", "rabbit", "raccoon", "squirrel"),
        ),
        folders=("terra_incognita",),
        layouts=(_CLASS_FOLDERS, "eccv_18_all_images_sm/ with the annotation files"),
        licence="see Caltech Camera Traps, on lila.science",
        source=Archives(
            (
                RemoteFile(f"{_CAMERA_TRAPS}/eccv_18_annotations.tar.gz"),
                RemoteFile(f"{_CAMERA_TRAPS}/eccv_18_all_images_sm.tar.gz"),
            )
        ),
    ),
    Benchmark(
        name="DomainNet",
        images=586_575,
        domains=6,
        classes=345,
        counts={
            "clipart": 48_129,
            "infograph": 51_605,
            "painting": 72_266,
            "quickdraw": 172_500,
            "real": 172_947,
            "sketch": 69_128,
        },
        surplus_hint="The original zips hold 9,431 duplicates, which are left out when "
        "<domain>_train.txt and <domain>_test.txt lie beside the domains.",
        folders=("domain_net",),
        layouts=(f"{_CLASS_FOLDERS}, with or without <domain>_<train|test>.txt",),
        licence="non-commercial research",
        source=HubDataset("wltjr1007/DomainNet", "ee20570ae7a29c51571e55a9a17983f7625295d6"),
        cached=(2, 1),
    ),
    Benchmark(
        name="Camelyon17",
        images=455_954,
        domains=5,
        classes=2,
        folders=("camelyon17_v1.0",),
        layouts=("metadata.csv and patches/",),
        licence="CC0",
        source=Archives(
            (
                RemoteFile(
                    _CODALAB.format("0xe45e15f39fb54e9d9e919556af67aabe"), size=10_658_709_504
                ),
            )
        ),
    ),
    Benchmark(
        name="iWildCam",
        images=203_029,
        domains=323,
        classes=182,
        folders=("iwildcam_v2.0",),
        layouts=("metadata.csv and train/",),
        licence="CDLA-Permissive-1.0",
        source=Archives(
            (
                RemoteFile(
                    _CODALAB.format("0x6313da2b204647e79a14b468131fcd64"), size=11_957_420_032
                ),
            )
        ),
        metric="macro_f1",
        pooled_batches=True,
    ),
)

CATALOGUE: dict[str, Benchmark] = {benchmark.name: benchmark for benchmark in _BENCHMARKS}


def bare(name: str) -> str:
    """A name without its case and separators: `Real_World` and `real world` are the same."""
    return name.casefold().translate(dict.fromkeys(b" _-"))


def benchmark_named(name: str) -> Benchmark | None:
    return next((known for known in _BENCHMARKS if bare(known.name) == bare(name)), None)
