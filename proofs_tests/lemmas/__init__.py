"""z3 proofs of the error rules. `docs/evidence.md` says what they establish."""
