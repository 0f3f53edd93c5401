"""`dccl serve`, `status` and `cancel`."""

import datetime
import json
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import psutil
import pytest
from cryptography import x509
from distributed import Client, Security
from distributed.comm import CommClosedError

from benchmarks.faults.warm_service import WarmService
from featcache.cluster import connect
from featcache.credentials import Contact, Credentials, service_file
from tests.caches.processes import warm_forkserver
from tests.sweeps.waiting import family, has_ended, job_processes, until
from trainer.jobs.backlog import Backlog
from trainer.jobs.job import Job, JobState
from trainer.jobs.order import JobOrder
from trainer.jobs.status import survey
from trainer.jobs.submission import enqueue, submit
from trainer.runs.folder import RunError, RunFolder

pytestmark = pytest.mark.slow


def order(needs=None, **settings):
    return JobOrder(settings=settings, output=Path("output"), needs=needs)


@contextmanager
def warm_service():
    """This user's service, with workers and jobs that start at once."""
    with WarmService(warm_forkserver(), service_file().parent, Path("logs").absolute()) as service:
        yield service
    assert service.process.exitcode == 0


class TestAnIdleService:
    @pytest.fixture(scope="class")
    @staticmethod
    def service(command_line, tmp_path_factory):
        folder = tmp_path_factory.mktemp("idle") / "service"
        command = command_line("serve", "--json", device="cpu", dir=folder)
        announcement = folder.with_suffix(".json")
        with announcement.open("w") as out, subprocess.Popen(command, stdout=out) as process:
            try:
                until(lambda: announcement.read_text().endswith("}\n") or process.poll())
                yield json.loads(announcement.read_text())
            finally:
                process.terminate()
        assert process.returncode == 0

    def test_listens_on_loopback_alone_and_holds_no_torch(self, service):
        processes = family(service["pid"])
        sockets = [socket for process in processes for socket in process.net_connections()]
        assert {socket.laddr.ip for socket in sockets if socket.status == psutil.CONN_LISTEN} == {
            "127.0.0.1"
        }
        with connect(service["scheduler_file"]) as client:
            assert client.submit(eval, "'torch' in __import__('sys').modules").result() is False

    def test_keeps_lasting_credentials_to_its_owner(self, service):
        file = Path(service["scheduler_file"])
        assert (file.stat().st_mode & 0o777, file.parent.stat().st_mode & 0o777) == (0o600, 0o700)
        pem = Contact.read(file).credentials.certificate.encode()
        expiry = x509.load_pem_x509_certificate(pem).not_valid_after_utc
        assert (expiry - datetime.datetime.now(datetime.UTC)).days > 9 * 365

    def test_admits_its_owner_by_address(self, service, monkeypatch):
        monkeypatch.setenv("DCCL_SERVICE", str(Path(service["scheduler_file"]).parent))
        with connect(service["address"].replace("tls://127.0.0.1", "localhost")) as client:
            assert len(client.nthreads()) == 1

    def test_refuses_a_client_without_its_credentials(self, service, dccl):
        Contact(service["address"], Credentials.new()).write(Path("other.json"))
        for scheduler in (service["address"], "other.json"):
            error = dccl("train", dataset="any", scheduler=scheduler, fails=True).err
            assert "its credentials" in error

    def test_refuses_a_client_that_knows_only_its_certificate(self, service):
        public = Contact.read(Path(service["scheduler_file"])).credentials.certificate
        own = Credentials.new()
        security = Security(
            tls_ca_file=public, tls_client_cert=own.certificate, tls_client_key=own.key
        )
        with pytest.raises(CommClosedError):
            Client(service["address"], security=security, timeout=5)

    def test_has_its_folder_and_its_port_to_itself(self, service, dccl):
        folder, port = Path(service["scheduler_file"]).parent, service["address"].split(":")[-1]
        assert "already running" in dccl("serve", dir=folder, fails=True).err
        assert "Change --host or --port" in dccl("serve", port=port, fails=True).err

    def test_gives_up_a_job_that_is_killed_three_times(self, service, tmp_path):
        job = Job.training(RunFolder(tmp_path / "a"))
        job.write_order(order(dataset="any"))
        with connect(service["scheduler_file"]) as client:
            future = enqueue(client, [job])[job]
            for _ in range(3):
                (process,) = until(lambda: job_processes(service["pid"]))
                process.kill()
                until(partial(has_ended, process))
            future.result()
        assert job.outcome().state == JobState.FAILED
        assert "3 times (Killed)" in job.outcome().cause


def test_a_job_does_a_build_that_another_sweep_has_asked_for_anew(tmp_path):
    build, job = Job.building(tmp_path, Path("cache")), Job.training(RunFolder(tmp_path / "a"))
    build.write_order(order(dataset="any", view_seed=-1))
    job.write_order(order(needs=build.name))
    cause = "Its cache was not built. --view-seed must be at least 0, not -1."
    with warm_service() as service, connect(str(service_file())) as client:
        enqueue(client, [job])[job].result()
        until(lambda: f"a failed. {cause}" in service.messages)
    assert job.outcome() == (JobState.FAILED, cause)


def test_jobs_outlive_their_worker_and_the_service_until_cancelled(dccl, endless, sweep_file):
    def states():
        return [job.state for job in survey(Path("runs"))]

    with warm_service() as service:
        address = service.announcement["address"]
        dccl("sweep", sweep_file("[grid]\nseed = [0, 1]"), "--detach", **endless)
        until(lambda: survey(Path("runs"))[0].step)
        assert states() == ["running", "queued"]
        first = survey(Path("runs"))[0]
        log = Path(first.log)
        assert len(dccl("cancel", "runs", "seed1", "--json").json["cancelled"]) == 1

        (process,) = service.jobs()
        process.parent().kill()
        until(lambda: has_ended(process))
        assert "and saved" in log.read_text()
        until(lambda: goes_on(first.path))
    assert states() == ["interrupted", "cancelled"]

    with warm_service() as again:
        assert (again.announcement["address"], again.announcement["resumed_jobs"]) == (address, 1)
        until(lambda: goes_on(first.path))
        assert dccl("cancel", first.path).out == f"Cancelled {first.name}\n"
        assert not again.jobs()
    assert [log.read_text().count(text) for text in ("Started", "Resuming", "and saved")] == [
        3,
        2,
        3,
    ]
    assert states() == ["cancelled", "cancelled"]


def goes_on(run):
    before = survey(Path(run))[0].step
    time.sleep(0.2)
    return survey(Path(run))[0].step > before


def test_a_waiting_command_is_told_that_the_service_has_stopped(tmp_path):
    run = RunFolder(tmp_path / "runs" / "busy")
    job = Job.training(run)
    with (
        warm_service() as service,
        run.locked(),  # so that the job waits, and starts no process
        connect(service.announcement["address"]) as client,
    ):

        def stop_the_service():
            until(lambda: job.is_recorded and any(client.processing().values()))
            service.process.terminate()

        threading.Thread(target=stop_the_service).start()
        with pytest.raises(RunError, match="resume when it starts again"):
            submit(client, {job: order()}, tmp_path / "runs", detach=False)
    assert Backlog(service_file().parent).unfinished() == [job]


def test_a_damaged_job_keeps_no_other_from_being_taken_up(tmp_path):
    jobs = [Job.training(RunFolder(tmp_path / name)) for name in ("damaged", "intact")]
    for job in jobs:
        job.write_order(order())
    backlog = Backlog(tmp_path / "service")
    backlog.add(jobs)
    (jobs[0].path / "job.json").write_text("{")
    assert backlog.unfinished() == jobs[1:]


def test_status_shows_plain_runs_without_torch(dccl, shared_cache, brief):
    (result,) = dccl("train", "--json", cache=shared_cache, test_domain="red", **brief).json
    run = RunFolder(Path(result["path"]))
    script = (
        "import sys; sys.modules['torch'] = sys.modules['distributed'] = None\n"
        "from cli.main import main; main(['status', 'runs', '--json'])"
    )
    (job,) = json.loads(subprocess.check_output([sys.executable, "-c", script]))["jobs"]
    assert (job["state"], job["test_accuracy"]) == ("finished", result["test_accuracy"])

    (run.path / "result.json").unlink()
    assert [(job.state, job.step) for job in survey(run.path)] == [("interrupted", 4)]
    with run.locked():
        assert "running" in dccl("status", "runs").out
        assert "Ctrl-C stops" in dccl("cancel", "runs").err
    (run.path / "result.json").write_text("{")
    assert "result.json is damaged" in dccl("status", "runs").out


def test_a_missing_folder_or_job_is_named(dccl, tmp_path):
    assert "no folder absent" in dccl("status", "absent", fails=True).err
    assert "matches 'seed9'" in dccl("cancel", tmp_path, "seed9", fails=True).err
