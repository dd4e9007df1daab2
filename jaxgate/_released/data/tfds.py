from jaxgate.data.formats.tfds import *
