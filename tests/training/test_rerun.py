"""What a run keeps of its method and its sweep, and `dccl rerun`."""

import json
import shlex
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from tests.models import sample_network  # noqa: F401
from tests.pictures import write_dataset
from trainer import Predictor
from trainer.jobs import process
from trainer.methods.files import MethodFile
from trainer.runs.folder import RunFolder
from trainer.sweeps.definition import PRESETS, read_sweep
from trainer.sweeps.plan import plan_sweep

RELEASED = Path(__file__).parents[1] / "models" / "samples"
SAMPLES = Path(__file__).with_name("samples")
FILES = {
    "own.py": """\
from pathlib import Path
from trainer import Swad
import scaling
Path("was-run").touch()

class Own(Swad):
    def predict_logits(self, encode, images):
        return scaling.FACTOR * super().predict_logits(encode, images)
""",
    "scaling.py": "from parts.numbers import FACTOR\r\n",
    "parts/numbers.py": "FACTOR = 2",
}
VERSIONED = "from trainer import Swad\nclass Own(Swad):\n    results_version = 1\n"


@pytest.fixture
def own():
    others = {".env": "TOKEN=1", "unused.py": "", "parts/notes.txt": ""}
    for name, text in (FILES | others).items():
        Path("my code", name).parent.mkdir(parents=True, exist_ok=True)
        Path("my code", name).write_text(text)
    return Path("my code/own.py")


def contents(folder):
    files = filter(Path.is_file, Path(folder).rglob("*"))
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in files}


def commit(folder):
    def git(*words):
        return subprocess.check_output(["git", *words], cwd=folder, text=True).strip()

    git("init", "-q")
    git("add", ".")
    git("-c", "user.name=a", "-c", "user.email=a@b.c", "commit", "--no-gpg-sign", "-qm", "All")
    return git("rev-parse", "HEAD")


def advised(outcome):
    """The words after `dccl` of the command that ends an error."""
    return shlex.split(outcome.err.splitlines()[-1])[1:]


def differing(answer):
    return {found["what"] for found in answer["differences"]}


def edit(file, change):
    record = json.loads(file.read_text())
    change(record)
    file.write_text(json.dumps(record))


def test_a_run_keeps_its_methods_files_and_nothing_beside_them(train, own):
    folder = train(algorithm=own, steps=1).folder
    assert contents(folder.method) == {name: text.encode() for name, text in FILES.items()}
    assert folder.read_settings()["method"]["git_commit"] is None
    assert not train(steps=1, algorithm="erm").folder.method.exists()


@pytest.mark.slow
def test_it_records_the_commit_and_whether_its_files_were_in_it(train, own):
    head = commit(".")
    Path("my code/unused.py").write_text("# no part of the method")
    clean = train(algorithm=own, steps=1).folder.read_settings()["method"]
    Path("my code/parts/numbers.py").write_text("FACTOR = 3")
    edited = train(algorithm=own, steps=1).folder.read_settings()["method"]
    assert (clean["git_commit"], clean["git_modified"]) == (head, False)
    assert (edited["git_commit"], edited["git_modified"]) == (head, True)


def test_a_link_names_the_copy_as_it_names_the_method(own):
    Path("linked.py").symlink_to(own)
    assert MethodFile(Path("linked.py")).copy.keys() == FILES.keys() - {"own.py"} | {"linked.py"}


@pytest.mark.slow
def test_after_an_edit_the_error_gives_a_command_that_loads_the_model(dccl, train, own, live):
    run = train(algorithm=own, out="my runs")
    own.write_text(FILES["own.py"] + "# a thought")
    Path("was-run").unlink()
    unnamed = dccl("predict", run.folder.path, live["dataset"] / "red", "--json", fails=True)
    assert not Path("was-run").exists()
    assert len(dccl(*advised(unnamed)).json) == 18
    for file in (own, "gone.py"):
        refused = dccl("evaluate", run.folder.path, "--json", algorithm=file, fails=True)
        assert dccl(*advised(refused)).json["accuracy"] == run.result["test_accuracy"]
    assert advised(dccl("export", run.folder.path, "out", fails=True))[0] == "evaluate"

    (copy := run.folder.method / "own.py").write_text(own.read_text())
    assert "as it was then" in dccl("evaluate", run.folder.path, algorithm=copy, fails=True).err


def test_a_script_beside_the_edited_helpers_loads_the_copy(train, own, live, monkeypatch):
    folder, image = train(algorithm=own, steps=1).folder, live["dataset"] / "red/bar/000.png"
    (before,) = Predictor(folder.path, algorithm=str(own))([image])
    Path("my code/scaling.py").write_text("FACTOR = -1")
    monkeypatch.syspath_prepend(own.parent.absolute())
    (after,) = Predictor(folder.path, algorithm=str(folder.method / "own.py"))([image])
    assert after == before


@pytest.mark.slow
def test_an_ensemble_keeps_the_code_of_its_member(dccl, train, own):
    runs = [train(algorithm=name, steps=1).folder.path for name in (own, "erm")]
    made = dccl("soup", *runs, "--json", "--ensemble", "--uniform", algorithm=own).json
    shutil.rmtree("runs")
    shutil.rmtree(own.parent)
    scores = dccl(*advised(dccl("evaluate", "soup", "--json", fails=True))).json
    assert scores["accuracy"] == made["test_accuracy"]


@pytest.mark.slow
def test_a_rerun_takes_the_copy_only_when_named_and_gives_the_same_model(dccl, train, own):
    head = commit(own.parent)
    run = train(algorithm=own)
    before = contents(run.folder.path)
    Path("was-run").unlink()
    refused = dccl("rerun", run.folder.path, "--json", fails=True)
    assert not Path("was-run").exists()
    shutil.rmtree(own.parent)
    answer = dccl(*advised(refused)).json
    again = RunFolder(Path(answer["path"]))
    assert again.path == Path("reruns", run.folder.path.name)
    assert (answer["differences"], answer["same_weights"]) == ([], True)
    assert again.model.read_bytes() == run.model_bytes
    assert again.read_settings()["method"]["git_commit"] == head
    assert contents(run.folder.path) == before


def test_a_record_cannot_name_code_for_a_built_in_method(dccl, train, own):
    folder = train(algorithm="erm", steps=1).folder
    planted = {"algorithm": str(own), "options": {"algorithm": str(own)}}
    for key in ("given", "recipe"):
        edit(folder.path / "settings.json", lambda record, key=key: record[key].update(planted))
    dccl("rerun", folder.path, "--dry-run")
    assert "built-in erm" in dccl("rerun", folder.path, algorithm=own, fails=True).err
    assert not Path("was-run").exists()


@pytest.mark.slow
def test_a_rerun_replaces_nothing(dccl, train):
    run = train(algorithm="erm", steps=1, out="reruns").folder.path
    before = contents(run)
    Path("link").symlink_to("reruns")
    for out, message in {"link": "replaces nothing", run / "in": "within the run"}.items():
        assert message in dccl("rerun", run, out=out, fails=True).err
    assert "are identical" in dccl("rerun", run).out
    assert dccl("rerun", run, "--json").json["path"] == f"reruns/3/{run.name}"
    assert contents(run) == before


@pytest.mark.slow
def test_an_unfinished_run_is_repeated_elsewhere(dccl, train, at_step):
    at_step(1, lambda: signal.raise_signal(signal.SIGTERM))
    train(algorithm="erm", fails=True)
    (run,) = Path("runs").iterdir()
    before = contents(run)
    assert "replaces nothing" in dccl("rerun", run, out="runs", fails=True).err
    assert "not recorded its versions" in dccl("rerun", run).out
    assert contents(run) == before


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags",
    [
        {"test_domain": None, "algorithm": "probe", "steps": None, "eval_every": None}
        | {"batch_size": None},
        {"test_domain": None, "train_domain": "red", "steps": None, "epochs": 1, "gt": False},
        {"test_domain": None, "protocol": "all-domains", "algorithm": "coral", "set": "gamma=2"},
        {"probe_init": True, "algorithm": "swad", "selection": "last", "flip": False},
        {"algorithm": "pcl", "teacher": "teacher", "label_ratio": 0.5},
    ],
)
def test_every_kind_of_run_resolves_to_itself(dccl, train, shared_cache, flags):
    Path("teacher").symlink_to(shared_cache)
    run = train(**{"steps": 1} | flags).folder.path
    answer = dccl("rerun", run, "--dry-run", "--json").json
    assert (answer["differences"], answer["path"]) == ([], f"reruns/{run.name}")
    assert not Path("reruns").exists()


@pytest.mark.slow
def test_inputs_are_found_from_elsewhere_and_after_a_move(dccl, train, live, monkeypatch, tmp_path):
    write_dataset(tmp_path / "project" / "shapes")
    monkeypatch.chdir("project")
    shutil.copy(live["weights"], "w.safetensors")
    flags = live | {"dataset": "shapes", "weights": "w.safetensors", "steps": 1}
    name = train(**flags, init=train(**flags).folder.path).folder.path.name
    monkeypatch.chdir(tmp_path)
    shutil.copytree(f"project/runs/{name}", "alone")
    assert dccl("rerun", "alone", "--dry-run", "--json").json["differences"] == []
    Path("project").rename("moved")
    assert dccl("rerun", f"moved/runs/{name}", "--json").json["same_weights"]
    assert "Name its place with --init" in dccl("rerun", "alone", fails=True).err


@pytest.mark.slow
def test_it_says_what_differs(dccl, train, live, shapes, random_weights):
    weights = shutil.copy(live["weights"], "w.safetensors")
    run = train(**live | {"dataset": shapes, "weights": weights}, algorithm="erm").folder.path
    (shapes / "blue/bar/000.png").unlink()
    shutil.copy(random_weights("test_resnet", seed=1), weights)
    edit(run / "result.json", lambda result: result["versions"].update(torch="1.0"))
    outcome = dccl("rerun", run, "--json")
    assert differing(outcome.json) == {"images", "number of images", "weights", "version of torch"}
    assert "number of images: 54 then, 53 now" in outcome.err
    assert outcome.json["same_weights"] is False


@pytest.mark.slow
def test_a_cache_that_is_gone_is_built_by_the_command_given(dccl, train, tiny, shapes):
    cache = dccl("cache", "build", "--json", dataset=shapes, views=1, probes=2, **tiny).json["path"]
    anchored, plain = (train(cache=cache, algorithm=name, steps=1) for name in ("dccl", "erm"))
    shutil.rmtree("caches")
    assert dccl("rerun", plain.folder.path, "--json").json["same_weights"]
    dccl(*advised(dccl("rerun", anchored.folder.path, fails=True)))
    answer = dccl("rerun", anchored.folder.path, "--json").json
    assert (answer["differences"], answer["same_weights"]) == ([], True)


@pytest.mark.slow
def test_a_default_that_has_changed_keeps_its_recorded_value(dccl, train):
    Path("own.py").write_text(VERSIONED + "    recipe_defaults = {'lr': 0.01}")
    run = train(algorithm="own.py", steps=1).folder.path
    Path("own.py").write_text(VERSIONED)
    answer = dccl("rerun", run, "--json", algorithm="own.py").json
    assert (differing(answer), answer["same_weights"]) == ({"method's files"}, True)


@pytest.mark.slow
@pytest.mark.parametrize("sample", [RELEASED / "dmg", SAMPLES / "finished_1"], ids=["2", "1"])
def test_a_released_run_is_trained_again(dccl, sample, random_weights):
    run = shutil.copytree(sample, "project/runs/old")
    assert "Name its place with --dataset" in dccl("rerun", run, fails=True).err
    shutil.copytree(SAMPLES / "pinned" / "shapes", "project/shapes")
    assert "Name its place with --weights" in dccl("rerun", run, fails=True).err
    pinned = SAMPLES / "pinned" / "weights.safetensors"
    weights = pinned if sample.name == "dmg" else random_weights("sample_resnet")
    answer = dccl("rerun", run, "--json", weights=weights).json
    assert answer["result"]["recipe"] == answer["original"]["recipe"]
    assert ("images" in differing(answer)) == (sample.name == "finished_1")


def test_a_run_without_a_copy_names_the_file_that_it_was_given(dccl, train, own):
    folder = train(algorithm=own, steps=1).folder
    shutil.rmtree(folder.method)
    edit(folder.path / "settings.json", lambda s: [*map(s.pop, ("method", "absolute_paths"))])
    refused = dccl("rerun", folder.path, "--dry-run", fails=True)
    assert "has no copy" in refused.err
    assert "Nothing differs" in dccl(*advised(refused)).out


@pytest.mark.parametrize(
    ("name", "message"), [("soup", "is a soup"), ("export", "is an export"), ("", "holds runs")]
)
def test_what_is_no_run_is_named(dccl, name, message):
    assert message in dccl("rerun", RELEASED / name, fails=True).err


@pytest.mark.slow
def test_a_job_keeps_the_sweep_file_as_it_was_planned(dccl, own, shared_cache, brief, monkeypatch):
    monkeypatch.setattr(process, "_stop_with_the_worker", lambda _: None)  # there is none
    text = f"\ufeff# étude\r\nalgorithm = '{own}'\r\ntest_domain = 'red'".encode()
    (file := Path("my code/study.toml")).write_bytes(text)
    head = commit(own.parent)
    plan = plan_sweep(read_sweep(str(file), brief | {"cache": shared_cache}), str)
    ((job, order),) = plan.runs.items()
    job.write_order(order)
    file.write_text("steps = 9")
    assert process.main(job) == 0
    again = dccl(*advised(dccl("rerun", job.run.path, "--json", fails=True))).json
    assert again["same_weights"]
    for folder in (job.run, RunFolder(Path(again["path"]))):
        settings = folder.read_settings()
        assert folder.sweep_file.read_bytes() == text
        assert settings["sweep"] == {"name": file.name, "git_commit": head, "git_modified": False}
        assert (contents(folder.method).keys(), settings["method"]["git_commit"]) == (
            FILES.keys(),
            head,
        )


def test_a_preset_is_kept_without_a_commit():
    file = read_sweep("main", {}).file
    assert (file.text, file.git_commit) == (PRESETS["main"].read_text(), None)


@pytest.mark.slow
def test_runs_of_one_version_whose_files_differ_are_not_averaged_in_silence(dccl, train):
    Path("own.py").write_text(VERSIONED)
    train(algorithm="own.py", steps=1)
    train(algorithm="own.py", steps=1, seed=1)
    same = dccl("report")
    assert "files differ" not in same.out + same.err
    Path("own.py").write_text(VERSIONED + "# a thought")
    assert "files of own@v1 differ" in train(algorithm="own.py", steps=1).messages
    last = train(algorithm="own.py", steps=1, seed=2)
    for form in ("table", "markdown", "csv", "latex", "json"):
        report = dccl("report", format=form)
        assert last.result["method_hash"][:6] in report.out
        assert str(last.folder.path) in report.err


@pytest.mark.slow
def test_a_run_that_is_resumed_with_edited_files_says_so(dccl, train, at_step):
    Path("own.py").write_text(VERSIONED)
    first = MethodFile(Path("own.py")).hash
    at_step(1, lambda: signal.raise_signal(signal.SIGTERM))
    train(algorithm="own.py", fails=True)
    Path("own.py").write_text(VERSIONED + "# a thought")
    folder = train(algorithm="own.py").folder
    assert contents(folder.method) == {"own.py": Path("own.py").read_bytes()}
    assert folder.read_settings()["method"]["earlier_hashes"] == [first]
    assert "resumed with edited" in dccl("rerun", folder.path, "--dry-run", algorithm="own.py").err


def test_an_older_run_that_mirrored_a_cache_without_flips_does_so_again(dccl, train, tiny, shapes):
    cache = dccl("cache", "build", "--json", dataset=shapes, views=1, flip=False, **tiny).json
    folder = train(cache=cache["path"], algorithm="erm", flip=True, steps=1).folder.path
    edit(folder / "settings.json", lambda record: record["given"].pop("flip"))
    assert not differing(dccl("rerun", folder, "--dry-run", "--json").json)
