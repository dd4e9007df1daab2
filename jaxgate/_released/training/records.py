from jaxgate.runs.records import *
