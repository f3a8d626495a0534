"""From evidence to a cause and advice. The wording that decides a cause is data, in rules/.

It is a function of the evidence and the run. What it needs from the disk, watch/findings.py has gathered.
"""

from colabguard.diagnosis.attempts import explain
from colabguard.diagnosis.causes import diagnose, from_errors
from colabguard.diagnosis.incurable import give_up_advice
from colabguard.diagnosis.notes import observations

__all__ = ["diagnose", "explain", "from_errors", "give_up_advice", "observations"]
