from jaxgate.runs.stored_run import *
