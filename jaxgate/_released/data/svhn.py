from jaxgate.data.formats.svhn import *
