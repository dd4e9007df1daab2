from jaxgate.runs.tensorboard import *
