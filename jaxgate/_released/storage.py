from jaxgate._io.storage import *
