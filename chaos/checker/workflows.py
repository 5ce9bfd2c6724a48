"""The properties of workflows, from the rows that their steps and jobs have committed."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from chaos.checker.history import History

LABELS = [f"label{number}" for number in range(5)]
STEP_EFFECTS = ["charge", *LABELS, "fan-in", "ship"]
COMPENSATIONS = ["refund", "release"]
# The results of the labels are the powers of 2.
LABEL_TOTAL = 2 ** len(LABELS) - 1


@dataclass
class WorkflowRecord:
    """One committed start of a workflow. `state` is "cancelled" if its job is not stored."""

    name: str
    ending: str
    state: str
    error: str
    # In order of insertion.
    effects: list[str] = field(default_factory=list)
    tokens: set[str] = field(default_factory=set)
    fan_in_total: int | None = None


def list_workflows(history: History) -> list[WorkflowRecord]:
    event = history.run_events.get("workflows", defaultdict(list))
    stored = {job_id: (state, error or "") for job_id, state, error in event["stored"]}
    workflows = {
        name: WorkflowRecord(name, ending, *stored.get(int(job_id), ("cancelled", "")))
        for name, job_id, ending in map(str.split, event["starts"])
    }
    for name, effect, token, result in map(str.split, event["effects"]):
        workflow = workflows.setdefault(name, WorkflowRecord(name, "never started", "running", ""))
        workflow.effects.append(effect)
        workflow.tokens.add(token)
        if effect == "fan-in":
            workflow.fan_in_total = int(result)
    return [*workflows.values()]


def find_wrong_endings(history: History) -> Iterator[str]:
    for workflow in list_workflows(history):
        # A cancellation can come too late, and injected faults can reach the crash limit.
        is_late = (workflow.ending, workflow.state) == ("cancelled", "done")
        has_crashed = "Crashed:" in workflow.error
        if workflow.state != workflow.ending and not (is_late or has_crashed):
            yield f"{workflow.name} is {workflow.state}, not {workflow.ending}: {workflow.error}"
        elif workflow.state != "cancelled" and not has_crashed:
            for effect in STEP_EFFECTS:
                if effect not in workflow.effects:
                    yield f"{workflow.name} is {workflow.state} without its effect {effect}"


def find_repeated_steps(history: History) -> Iterator[str]:
    counts = Counter((event["name"], event["step"]) for event in history.workflow_steps)
    for (name, step), count in counts.items():
        if count > 1:
            yield f"{name} ran and finished step {step} {count} times"
    for workflow in list_workflows(history):
        if len(workflow.tokens) > 1:
            yield f"{workflow.name} used {len(workflow.tokens)} results of one step"


def find_wrong_workflow_effects(history: History) -> Iterator[str]:
    for workflow in list_workflows(history):
        effects = workflow.effects
        for effect in STEP_EFFECTS:
            if effects.count(effect) > 1:
                yield f"{workflow.name} had its effect {effect} {effects.count(effect)} times"
        if "fan-in" in effects and (
            workflow.fan_in_total != LABEL_TOTAL
            or not {*LABELS} <= {*effects[: effects.index("fan-in")]}
        ):
            yield f"{workflow.name} fanned in to {workflow.fan_in_total} after {effects}"


def find_wrong_compensations(history: History) -> Iterator[str]:
    for workflow in list_workflows(history):
        effects = workflow.effects
        step_count = sum(effect in STEP_EFFECTS for effect in effects)
        # An effect proves that the compensations before its step were added. One more may be.
        added_counts = (
            [0] if workflow.state == "done" else [[0, 1], [1, 2], [2]][min(step_count, 2)]
        )
        if effects[step_count:] not in [COMPENSATIONS[2 - count :] for count in added_counts]:
            yield f"{workflow.name} is {workflow.state}, and had the effects {effects}"


def compute_workflow_statistics(history: History) -> dict[str, int]:
    workflows = list_workflows(history)
    effects = Counter(effect for workflow in workflows for effect in workflow.effects)
    states = Counter(workflow.state for workflow in workflows)
    return {
        "workflows": len(workflows),
        **{f"  {state} workflows": states[state] for state in ("dead", "cancelled")},
        "  fan-ins": effects["fan-in"],
        "  compensations": sum(effects[name] for name in COMPENSATIONS),
    }
