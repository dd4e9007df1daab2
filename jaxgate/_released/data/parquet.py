from jaxgate.data.formats.parquet import *
