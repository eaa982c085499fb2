"""What is fast: fused optimizer steps (`optim`) and ops with their VJPs (`ops`)."""
