"""How long the server waits for its own processes, and how they log."""

from typing import Annotated, Literal

from moeserve.config.section import Section, flag


class SupervisorSettings(Section, frozen=True):
    watchdog_timeout: Annotated[
        float, flag("seconds that a serving process or node may be silent before the server ends", ge=1)
    ] = 120
    join_timeout: Annotated[float, flag("seconds that nodes wait for each other at the start", gt=0)] = 600
    startup_timeout: Annotated[float, flag("seconds that a rank may take to load and warm up", gt=0)] = 3600


class LogSettings(Section, frozen=True):
    log_format: Annotated[Literal["plain", "json"], flag("`json` writes one object a line")] = "plain"
    log_level: Annotated[
        Literal["debug", "info", "warning", "error", "critical"],
        flag("the least severe records to show", "--uvicorn-log-level"),
    ] = "info"
