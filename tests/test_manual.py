"""The manual's links, commands, flags and names exist. test_manual_examples.py runs it."""

import re
import shlex

import pytest
import typer.main

import featcache
import trainer
import trainer.losses
from cli.main import app
from tests.manual import PAGES, ROOT, commands, inline_code, name_of, prose
from trainer.sweeps.definition import PRESETS, read_sweep

DCCL = typer.main.get_command(app)
FLAGS_OF_OTHER_PROGRAMS = {"--rehearse"}

every_page = pytest.mark.parametrize("page", PAGES, ids=name_of)


def anchors(page):
    """As GitHub makes them of headings."""
    headings = re.findall(r"^#+ (.+)$", prose(page), re.M)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def leads_somewhere(link, page):
    name, _, anchor = link.partition("#")
    target = page.parent / name if name else page
    return target.exists() and (not anchor or anchor in anchors(target))


def parse(words):
    """The command's parameters, as the real parser reads them. Nothing runs."""
    command, words = DCCL, list(words)
    while hasattr(command, "commands"):
        command = command.commands[words.pop(0)]
    return command.make_context("dccl", words).params


def flags_of(command):
    flags = {flag for option in command.params for flag in (*option.opts, *option.secondary_opts)}
    return flags.union(*map(flags_of, getattr(command, "commands", {}).values()))


@every_page
def test_relative_links_and_their_anchors_resolve(page):
    links = re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose(page))
    assert not [link for link in links if not leads_somewhere(link, page)]


@every_page
def test_commands_parse(page):
    for words in commands(page):
        parameters = parse(words)
        if words[0] == "sweep" and parameters["source"] != "sweep.toml":
            source = parameters["source"]
            read_sweep(source if source in PRESETS else str(ROOT / source), {})


@every_page
def test_commands_within_sentences_parse_but_for_their_arguments(page):
    for span in inline_code(page):
        if span.startswith("dccl "):
            try:
                parse(shlex.split(span)[1:])
            except typer.BadParameter as error:
                if not error.format_message().startswith("Missing argument"):
                    raise


@every_page
def test_flags_within_sentences_exist(page):
    named = {span.split()[0] for span in inline_code(page) if span.startswith("--")}
    assert named - FLAGS_OF_OTHER_PROGRAMS <= flags_of(DCCL) | {"--help"}


def test_every_public_name_and_preset_is_in_the_manual():
    code = " ".join(span for page in PAGES for span in inline_code(page))
    names = {*featcache.__all__, *trainer.__all__, *trainer.losses.__all__, *PRESETS}
    assert names <= set(re.findall(r"[\w-]+", code))
