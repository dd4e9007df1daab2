from jaxgate.data.formats.cifar import *
