"""Targets in other languages: programs that speak the protocol of docs/formats.md."""

from truestep.suite.programs.connection import Program, connected
from truestep.suite.programs.targets import program_optimizer, program_targets

__all__ = ["Program", "connected", "program_optimizer", "program_targets"]
