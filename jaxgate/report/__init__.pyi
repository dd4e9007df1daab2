from .analysis import analyse_record as analyse_record
from .shapes import ArmResult as ArmResult
from .shapes import ComparisonResult as ComparisonResult
from .shapes import SeedResult as SeedResult
from .shapes import StudyResults as StudyResults
from .units import Units as Units
from .verdicts import judge_record as judge_record
from .writing import write_report as write_report
