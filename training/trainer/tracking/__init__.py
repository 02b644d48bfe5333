"""What a run tells W&B, and the outbox in which it waits. The processes that send it are in `services`."""
