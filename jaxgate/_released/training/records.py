from jaxgate.runs.reading import *
from jaxgate.runs.records import *
