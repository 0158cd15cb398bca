"""The logger that model code shares with MindIE-SD. It is a plain one: configure it through `logging`."""

import logging

logger = logging.getLogger("mindie-sd")
