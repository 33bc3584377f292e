"""`moeserve serve`."""

import logging
import os
from collections.abc import Sequence

from moeserve.cli.flags import parse_command_line
from moeserve.errors import StartupError
from moeserve.logs import configure_logging
from moeserve.supervisor.supervisor import RANK_TARGET, supervise

logger = logging.getLogger(__name__)


def main(argv: Sequence[str], rank_target: str = RANK_TARGET) -> int:
    settings, remarks = parse_command_line(argv, os.environ)
    configure_logging(settings.logs, "supervisor")
    for remark in remarks:
        logger.info(remark)
    try:
        return supervise(settings, rank_target)
    except StartupError as error:
        logger.error("%s", error)
        return 1
