"""SecAgg+ as state machines that take and give bytes. See docs/protocol.md."""
