from jaxgate.data.formats.idx import *
