import shutil
from pathlib import Path

import pytest


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"algorithm": "dcl"}, "Did you mean dccl?"),
        ({"algorithm": "absent.py"}, "no such file"),
        ({"test_domain": "gren"}, "one of blue, green, red, not 'gren'. Did you mean green?"),
        ({"steps": 0}, "--steps must be at least 1"),
        ({"lr": "nan"}, "--lr must be finite"),
        ({"label_ratio": 1.5}, "--label-ratio must be at most 1"),
        ({"positives": "same"}, "one of any, same-domain, other-domains"),
        ({"algorithm": "swad", "cdc": False}, "--no-cdc would have no effect on swad"),
        ({"gt": False, "w_gt": 1}, "--w-gt would have no effect on dccl --no-gt"),
        ({"algorithm": "erm", "tolerance": 0.1}, "--tolerance would have no effect on erm"),
        ({"algorithm": "miro", "anchor_backbone": "resnet50"}, "no effect on miro"),
        ({"algorithm": "pcl", "probe_init": True}, "one linear layer"),
        ({"protocol": "official"}, "no official split"),
        ({"device": "gpu"}, "--device must be"),
        ({"device": "cuda:99"}, "is not there"),
        ({"cache": None}, "Name the images with --dataset"),
        ({"cache": None, "use_cache": True, "dataset": "PACS"}, "dccl cache build --dataset PACS"),
        ({"algorithm": "miro"}, "--augment aggressive, not standard"),
    ],
)
def test_a_bad_setting_is_named_and_nothing_is_written(train, flags, message):
    assert message in train(fails=True, **flags)
    assert not Path("runs").exists()


def test_flags_override_a_config_file_as_notepad_saves_it(train):
    Path("run.toml").write_bytes(b'\xef\xbb\xbfalgorithm = "SWAD"\r\nseed = 2\r\nlr = 1\r\n')
    result = train(config="run.toml", lr=1e-4).result
    assert (result["algorithm"], result["seed"], result["recipe"]["lr"]) == ("swad", 2, 1e-4)


def test_a_config_file_takes_a_flags_negative_form(train):
    Path("run.toml").write_text("no_gt = true")
    assert train(config="run.toml", steps=1).result["departures"]["gt"] is False


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("Own.selection = 'SWAD'", "selection must be 'swad' or 'best-validation'"),
        ("Own.typo = {'weights': {'cee': 2}}", "weights for no loss term: ['cee']"),
        ("Own.typo = {'rate_factors': {'clasifier': 2}}", "no parameter: 'clasifier'"),
    ],
)
def test_a_slip_in_a_users_method_is_named(train, line, message):
    Path("own.py").write_text(
        "from trainer.methods.erm import Swad\n"
        "class Own(Swad):\n"
        "    def __init__(self, *args):\n"
        "        super().__init__(*args)\n"
        "        vars(self).update(self.typo)\n" + line
    )
    assert message in train(fails=True, algorithm="own.py")


def test_a_doubtful_split_is_pointed_out(train, tiny, shapes):
    flags = tiny | {"cache": None, "dataset": shapes, "steps": 1}
    shutil.rmtree(shapes / "green")
    shutil.copytree(shapes / "blue" / "bar", shapes / "red" / "novel")
    assert "No training image is of bar, novel" in train(**flags).messages  # blue's are copies
    messages = train(split="domainbed", **flags).messages
    assert "No training image is of novel" in messages
    assert "include copies of" in messages
    assert "needs two source domains" in train(fails=True, positives="other-domains", **flags)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("sead = 1", "no setting 'sead'. Did you mean seed?"),
        ("label-ratio = 0.5", "Did you mean label_ratio?"),
        ('seed = "1"', "--seed must be a whole number, not '1'"),
        ("seed = true", "--seed must be a whole number"),
        ("algorithm = swad", "not valid TOML"),
    ],
)
def test_a_bad_config_file_is_explained(train, text, message):
    Path("run.toml").write_text(text)
    assert message in train(fails=True, config="run.toml")
