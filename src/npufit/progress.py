"""Progress goes to the `npufit` logger, which is silent until a program listens."""

import logging

logger = logging.getLogger("npufit")
logger.addHandler(logging.NullHandler())


def step(message: str) -> None:
    """Say which long step starts now."""
    logger.info(message)


def announce(message: str) -> None:
    """Say something that must stay on the screen while the work goes on."""
    logger.warning(message)
