"""No command drops a flag that is given twice."""

import pytest
import typer

from cli.main import app
from featcache.errors import SettingsError

_NUMBERS = {"--steps", "--lr", "--workers", "--port", "--images", "--sample", "--seed"}
_THINGS = {"--dataset", "--cache", "--config", "--out", "--algorithm", "--weights", "--device"}


def every_option(command, words=()):
    for name, below in getattr(command, "commands", {}).items():
        yield from every_option(below, (*words, name))
    yield from ((words, one) for one in command.params if one.opts[0].startswith("--"))


def test_two_things_are_refused_by_every_command_and_a_later_number_overrides(capsys):
    root, tried = typer.main.get_command(app), set()
    for words, option in every_option(root):
        flag = option.opts[0]
        if option.multiple or flag not in _NUMBERS | _THINGS | {"--domain"}:
            continue
        tried.add(flag)
        arguments = [*words, flag, "15", f"{flag}=30"]
        if flag in _NUMBERS and (*words, flag) != ("evaluate", "--sample"):  # which is a file
            root.make_context("dccl", arguments)
            assert capsys.readouterr().err == f"{flag} 30 overrides {flag} 15.\n"
        else:
            with pytest.raises(SettingsError, match=f"{flag} was given twice, as '15' and '30'"):
                root.make_context("dccl", arguments)
    assert tried >= _NUMBERS | _THINGS


def test_the_same_value_twice_a_later_switch_and_a_later_number_are_taken(dccl, shapes, tiny):
    again = ["--dataset", shapes, "--pixels", "--no-pixels", "--views", 9]
    built = dccl("cache", "build", "--dry-run", "--json", *again, dataset=shapes, views=3, **tiny)
    assert built.json["views"] == 3
    assert "--views 3 overrides --views 9." in built.err


def test_a_refusal_comes_before_any_work(dccl, tmp_path):
    error = dccl("report", "--out", "a.csv", "--out", "b.csv", fails=True).err
    assert "run the command once for each" in error
    assert not list(tmp_path.iterdir())


def test_a_value_that_looks_like_a_flag_is_no_flag(dccl):
    error = dccl("status", "--", "--json", fails=True).err
    assert "no folder --json" in error
    assert "twice" not in dccl("report", "--out", "--out", fails=True).err
