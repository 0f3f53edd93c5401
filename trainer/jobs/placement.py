"""Where a command's jobs run, and whether it waits for them."""

from dataclasses import dataclass

from featcache.credentials import service_file
from featcache.errors import SettingsError


@dataclass(frozen=True, kw_only=True)
class Placement:
    scheduler: str | None = None
    workers: int | None = None
    detach: bool = False
    dry_run: bool = False

    def __post_init__(self) -> None:
        if self.workers and (self.scheduler or self.detach):
            raise SettingsError(
                "--workers starts a cluster for this command alone, and "
                f"{'--scheduler' if self.scheduler else '--detach'} uses one that is running. "
                "Give one."
            )
        if self.detach and not self.scheduler and not service_file().is_file():
            raise SettingsError(
                "--detach needs a cluster that outlives this command. Start `dccl serve`, or name "
                "one with --scheduler."
            )

    @property
    def running_scheduler(self) -> str | None:
        """`--detach` alone means this user's service."""
        return self.scheduler or (str(service_file()) if self.detach else None)
