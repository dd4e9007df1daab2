from jaxgate.runs.importing import *
