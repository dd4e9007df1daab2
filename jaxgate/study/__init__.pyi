from .calls import Trial as Trial
from .estimate import dry_run as dry_run
from .judging import judge_scores as judge_scores
from .plan import load_study as load_study
from .runner import run_study as run_study
