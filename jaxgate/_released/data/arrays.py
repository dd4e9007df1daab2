from jaxgate.data.formats.arrays import *
