"""The command line for tests with several processes, with Gloo pinned to loopback."""

import sys
from functools import partial

from jax._src.lib import xla_client

from jaxgate.cli import main

if __name__ == "__main__":
    library = xla_client._xla
    library.make_gloo_tcp_collectives = partial(library.make_gloo_tcp_collectives, hostname="127.0.0.1")
    sys.exit(main())
