"""SecAgg+ rounds between processes, over gRPC. See docs/deployment.md."""

import os

# gRPC reads this on import. It would log each failed handshake, which is reported here in words.
os.environ.setdefault("GRPC_VERBOSITY", "NONE")
