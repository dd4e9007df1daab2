from .exporting import export_run as export_run
from .importing import import_run as import_run
from .shapes import RunResults as RunResults
from .shapes import Score as Score
from .stored_run import StoredRun as StoredRun
from .stored_run import load_run as load_run
from .stored_run import open_run as open_run
