import sys

from jaxgate.cli import main

sys.exit(main())
