from .estimate import dry_run as dry_run
from .own_objective import Trial as Trial
from .plan import load_study as load_study
from .runner import run_study as run_study
