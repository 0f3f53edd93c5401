"""`dccl analyze`: the papers' analyses."""

from pathlib import Path
from typing import Annotated, Any

import typer

from cli.models import DomainOption, RunArgument
from cli.options import Answer, given, with_json, with_options
from cli.terminal import print_table, say
from featcache.text import counted
from trainer.models.settings import UseSettings

app = typer.Typer(
    help="Look into an embedding: connectivity, t-SNE, activation maps.", no_args_is_help=True
)

OutOption = Annotated[Path, typer.Option(help="A .png, .pdf or .svg file.")]
_SOURCE = "A cache, for the pre-trained embedding, or a run, a soup or an export."


@app.command()
@with_options(UseSettings)
@with_json
def connectivity(source: Annotated[Path, typer.Argument(help=_SOURCE)], **flags: Any) -> Answer:
    """How well each class hangs together across domains. Lower is better."""
    settings = UseSettings.from_mapping(given(flags))
    from trainer.analyses.connectivity import analyze_connectivity

    result = analyze_connectivity(source, settings)
    yield result
    say(f"\nThe {result['embedding']} embedding of {result['dataset']}", "bold")
    rows = [[name, f"{value:.2f}"] for name, value in result["by_class"].items()]
    print_table(["class", "connectivity"], rows)
    say(f"Mean {result['mean']:.2f}, maximum {result['max']:.2f}. Lower is better.")


@app.command()
@with_options(UseSettings)
@with_json
def tsne(
    sources: Annotated[list[Path], typer.Argument(help=f"{_SOURCE} Each gets a panel.")],
    out: OutOption = Path("tsne.png"),
    images: Annotated[int, typer.Option(min=3, max=20_000, help="At most so many.")] = 2000,
    title: Annotated[
        list[str] | None, typer.Option(help="A panel's title. Repeat it for each source.")
    ] = None,
    domain: Annotated[
        list[str] | None, typer.Option(help="Only this domain's images. Repeat it for several.")
    ] = None,
    **flags: Any,
) -> Answer:
    """Draw embeddings of the same images side by side, coloured by class."""
    settings = UseSettings.from_mapping(given(flags))
    from trainer.analyses.tsne import draw_tsne

    drawn = draw_tsne(sources, out, settings, images, title or (), domain or ())
    yield drawn
    say(f"Drew {drawn['images']:,} images in {out}")


@app.command()
@with_options(
    UseSettings,
    only=["algorithm", "weights", "dataset", "cache", "data_dir", "skip_unreadable", "device"],
)
@with_json
def cam(
    run: RunArgument,
    files: Annotated[
        list[Path] | None, typer.Argument(help="Images, or folders. Default: held-out images.")
    ] = None,
    out: OutOption = Path("cam.png"),
    domain: DomainOption = None,
    images: Annotated[
        int | None, typer.Option(min=1, max=64, help="How many. Default: 8, or the files named.")
    ] = None,
    mistakes: Annotated[
        bool, typer.Option("--mistakes", help="The most confident mistakes.")
    ] = False,
    **flags: Any,
) -> Answer:
    """Draw where a model finds its class, in held-out images, its mistakes or your files."""
    settings = UseSettings.from_mapping(given(flags))
    from trainer.analyses.cam import draw_cam

    drawn = draw_cam(run, out, settings, domain, images, files or (), mistakes=mistakes)
    yield drawn
    if not drawn["images"]:
        say("The model makes no mistake on these images, so nothing is drawn.")
        return
    say(f"Drew {counted(len(drawn['images']), 'image')} in {out}, with maps of {drawn['tap']}")
