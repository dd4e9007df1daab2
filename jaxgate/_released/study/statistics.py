from jaxgate.stats.paired import *
