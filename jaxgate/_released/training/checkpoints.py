from jaxgate.runs.checkpoints import *
