from jaxgate._io.console import *
