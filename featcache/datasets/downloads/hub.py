"""The addresses of a dataset's parquet files on the Hugging Face hub, or on `HF_ENDPOINT`."""

import os
from dataclasses import replace

from huggingface_hub import HfApi, hf_hub_url
from huggingface_hub.hf_api import RepoFile
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from featcache.datasets.catalogue import HubDataset, RemoteFile
from featcache.datasets.downloads.remote_files import cause
from featcache.errors import DatasetError


def remote_files(dataset: HubDataset) -> list[RemoteFile]:
    api = HfApi(os.environ.get("HF_ENDPOINT", "").rstrip("/") or None)

    def address(path: str) -> str:
        return hf_hub_url(
            dataset.repository,
            path,
            repo_type="dataset",
            revision=dataset.revision,
            endpoint=api.endpoint,
        )

    files = dataset.files or _parquet_files(api, dataset)
    return [replace(file, address=address(file.address)) for file in files]


def headers() -> dict[str, str]:
    """The user's token, if there is one: the hub limits anonymous requests sooner."""
    return build_hf_headers()


def _parquet_files(api: HfApi, dataset: HubDataset) -> list[RemoteFile]:
    where = f"{api.endpoint}/datasets/{dataset.repository}"
    try:
        entries = api.list_repo_tree(
            dataset.repository, recursive=True, revision=dataset.revision, repo_type="dataset"
        )
        files = [
            RemoteFile(entry.path, f"sha256:{entry.lfs.sha256}" if entry.lfs else None, entry.size)
            for entry in entries
            if isinstance(entry, RepoFile) and entry.path.endswith(".parquet")
        ]
    except Exception as error:  # the hub's HTTP library, and so its errors, differ by version
        raise DatasetError(f"Cannot list {where}: {cause(error)}.") from error
    if not files:
        raise DatasetError(f"{where} has no parquet files.")
    return files
