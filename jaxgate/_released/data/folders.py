from jaxgate.data.formats.folders import *
