"""The job as the user gave it, and what each attempt adds to that."""

import os

from stallwatch.judge.action import rule_remedy
from stallwatch.judge.pace import LONG_DEADLINE
from stallwatch.model.job import Job
from stallwatch.model.policy import Policy
from stallwatch.model.rescue import RUN_VARIABLE
from stallwatch.model.run import Attempt, Run
from stallwatch.system import procfs


def environment_on_entry() -> dict[str, str]:
    """Return the environment that this process was given: Python adds a locale to `os.environ`."""
    return procfs.environment(os.getpid()) or dict(os.environ)


def new_token() -> str:
    return os.urandom(8).hex()


def remedy_environment(run: Run, policy: Policy) -> dict[str, str]:
    """Return the variables of the remedies tried. A rule's come from the policy, as the journal's are redacted."""
    current = {rule_remedy(index, rule.env).name: rule.env for index, rule in enumerate(policy.rules)}
    indices = {*range(len(policy.rules)), *(each.rule for each in run.incidents if each.rule is not None)}
    variables: dict[str, str] = {}
    for name, stored in run.remedies.items():
        from_rule = any(rule_remedy(index, stored).name == name for index in indices)
        variables |= current.get(name, {} if from_rule else stored)  # the rule may have been edited away
    return variables


def attempt_variables(job: Job, attempt: Attempt, run: Run, policy: Policy) -> dict[str, str]:
    """Return what an attempt adds to the job's environment, on every node."""
    settings = policy.checkpoints
    variables = remedy_environment(run, policy) | {
        "STALLWATCH_ATTEMPT": str(attempt.number),
        "STALLWATCH_STATE_DIR": str(job.state_dir),
        "STALLWATCH_AUTO_RESUME": str(int(settings.auto_resume and not settings.resume_args)),
        "STALLWATCH_RESCUE": str(int(settings.rescue and run.mode == "enforce")),
        "STALLWATCH_LONG_DEADLINE": str(int((policy.stall.after or policy.stall.min) >= LONG_DEADLINE)),
        RUN_VARIABLE: str(run.started),
    }
    return variables | ({"STALLWATCH_CHECKPOINT": attempt.resumed_from} if attempt.resumed_from else {})
