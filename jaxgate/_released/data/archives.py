from jaxgate.data.formats.archives import *
