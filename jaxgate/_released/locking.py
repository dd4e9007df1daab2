from jaxgate._io.locking import *
