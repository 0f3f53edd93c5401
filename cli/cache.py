"""`dccl cache`: stage one."""

import shlex
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.filesize import decimal

from cli.options import Answer, given, with_json, with_options
from cli.terminal import JsonFlag, print_json, print_table, say, tell
from featcache.errors import first_few
from featcache.settings import BuildSettings, SharedSettings

app = typer.Typer(help="Stage one: build and look after feature caches.", no_args_is_help=True)

CachePath = Annotated[Path, typer.Argument(help="The cache's folder.", show_default=False)]

_SOURCE_STATES = {
    "unchanged": "Its images are unchanged.",
    "gone": "Its images are not on this machine, so they were not compared.",
}


@app.command()
@with_options(BuildSettings)
@with_json
def build(
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Give the size and the work, and write nothing.")
    ] = False,
    **flags: Any,
) -> Answer:
    """Run the frozen network over a dataset once. Run again, it finishes, repairs or grows."""
    settings = BuildSettings(**given(flags))
    if dry_run:
        from featcache.cache.build.estimate import estimate_build

        yield (estimate := estimate_build(settings))
        _show_estimate(estimate)
        return
    from featcache.cache.build.builder import build_cache

    result = build_cache(settings)
    yield result.manifest.summary(result.path) | {
        "shards_built": result.shards_built,
        "shards_reused": result.shards_reused,
        "images_computed": result.images_computed,
        "stale_caches": [str(path) for path in result.stale],
    }
    say(
        f"{result.path}: {decimal(result.manifest.size)}, "
        f"{result.shards_built:,} shards built and {result.shards_reused:,} reused."
    )
    if result.shards_built and result.images_computed < result.manifest.images:
        say(f"The network ran on {result.images_computed:,} of {result.manifest.images:,} images.")
    for path in result.stale:
        command = shlex.join(["dccl", "cache", "remove", str(path)])
        say(f"{path} is now stale, and the new cache does not need it. To remove it:\n  {command}")


@app.command("list")
@with_options(SharedSettings, only=["cache_dir"])
@with_json
def list_caches(**flags: Any) -> Answer:
    """Show the caches in the cache folder."""
    from featcache.cache.library import summaries

    cache_dir = SharedSettings(**given(flags)).cache_dir
    caches = summaries(cache_dir)
    yield caches
    if rows := [_row(cache) for cache in caches if "error" not in cache]:
        print_table(["cache", "jitter", "pixels", "images", "size"], rows, text_columns=3)
    for cache in caches:
        if "error" in cache:
            tell(cache["error"], "yellow")
    if not caches:
        say(f"There is no cache in {cache_dir}. `dccl cache build --dataset NAME` makes one.")


@app.command()
@with_json
def info(path: CachePath) -> Answer:
    """Show what a cache holds."""
    from featcache.cache.format.manifest import read_manifest

    summary = read_manifest(path).summary(path)
    yield summary
    shown = summary | {
        "images": f"{summary['images']:,}",
        "domains": ", ".join(f"{name} ({count:,})" for name, count in summary["domains"].items()),
        "classes": ", ".join(summary["classes"]),
        "skipped": ", ".join(summary["skipped"]) or "none",
        "tune_last": summary["tune_last"] or "none",
        "bytes": decimal(summary["bytes"]),
    }
    print_table(["", ""], shown.items(), text_columns=2)


@app.command()
@with_options(SharedSettings, only=["dataset", "data_dir", "weights", "device"])
def verify(
    path: CachePath,
    sample: Annotated[
        int, typer.Option(min=0, metavar="N", help="Anchors to recompute; 0 needs no weights.")
    ] = 32,
    as_json: JsonFlag = False,
    **flags: Any,
) -> None:
    """Check every checksum, compare the source's images, and recompute a sample of anchors."""
    settings = SharedSettings(**given(flags))
    from featcache.cache.verdict import verify_cache

    verdict = verify_cache(path, settings, sample)
    if as_json:
        print_json(verdict.summary())
    if verdict.error:
        raise verdict.error
    if not as_json:
        say(f"{path} is intact: {verdict.files:,} files, {decimal(verdict.bytes)}.")
        say(_SOURCE_STATES[verdict.source])
        if verdict.anchors_recomputed:
            say(
                f"{verdict.anchors_recomputed:,} recomputed anchors agree within "
                f"{verdict.largest_anchor_error:.2%}."
            )


@app.command()
@with_json
def copy(
    path: Annotated[str, typer.Argument(help="The cache's folder or URL.", show_default=False)],
    dest: Annotated[
        str, typer.Argument(help="The copy's own folder, or a URL: s3://...", show_default=False)
    ],
) -> Answer:
    """Copy a cache with its pixels, checking every file. Run again, it resumes."""
    from featcache.cache.copies import copy_cache

    result = copy_cache(path, dest)
    yield asdict(result)
    say(
        f"{result.path}: {decimal(result.bytes)}, "
        f"{result.files_copied:,} files copied and {result.files_reused:,} already there."
    )


@app.command()
@with_json
def remove(path: CachePath) -> Answer:
    """Delete a cache. Shards that another cache uses stay, as do files that are not the cache's."""
    from featcache.cache.removal import remove_cache

    removal = remove_cache(path)
    yield asdict(removal)
    say(f"Removed {path}: {decimal(removal.bytes_freed)} freed.")
    if removal.bytes_shared:
        say(f"Other caches still use {decimal(removal.bytes_shared)} of its shards.")
    if removal.kept:
        say(f"These files were not the cache's, and stay:\n{first_few(removal.kept)}")


def _show_estimate(estimate: dict[str, Any]) -> None:
    from featcache.cache.format.identity import views_each

    contents = views_each(estimate["views"], estimate["tune_last"])
    say(
        f"{estimate['dataset']}{'' if estimate['is_present'] else ' (not here yet)'}: "
        f"{estimate['images']:,} images, {contents}, with "
        f"{estimate['backbone']} at {estimate['image_size']} px.\n"
        f"The cache takes {decimal(estimate['bytes'])} "
        f"{'with' if estimate['pixels'] else 'without'} pixels, and "
        f"{estimate['frozen_passes']:,} frozen passes of one image."
    )


def _row(cache: dict[str, Any]) -> list[str]:
    size = decimal(cache["bytes"]) if cache["finished"] else "unfinished"
    pixels = "yes" if cache["pixels"] else "no"
    jitter = cache["augment"] + ("" if cache["flip"] else ", no flip")
    tokens = f", last {cache['tune_last']}" if cache["tune_last"] else ""
    return [
        cache["path"],
        (jitter if cache["views"] else "no views") + tokens,
        pixels,
        f"{cache['images']:,}",
        size,
    ]
