from jaxgate.data.formats.records import *
