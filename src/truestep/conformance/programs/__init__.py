"""Targets in other languages: programs that speak the protocol of docs/protocol.md."""

from truestep.conformance.programs.connection import connected
from truestep.conformance.programs.program import Program
from truestep.conformance.programs.subjects import program_optimizer, program_targets

__all__ = ["Program", "connected", "program_optimizer", "program_targets"]
