"""The actions that the dashboard offers, by the name in their URL."""

from accounts.actions import Action
from gpuledger.dashboard.actions.findings import AcknowledgeAll
from gpuledger.dashboard.actions.stops import RestartAllocation, StopAllocation
from inventory import actions as inventory
from scheduling import actions as scheduling

ACTIONS: dict[str, type[Action]] = {
    action.name: action
    for action in (
        AcknowledgeAll,
        RestartAllocation,
        StopAllocation,
        inventory.AcceptCondition,
        inventory.ClearFault,
        inventory.CordonGpu,
        inventory.CordonNode,
        inventory.EndMaintenance,
        inventory.ExtendMaintenance,
        inventory.MarkCard,
        inventory.PollNow,
        inventory.StartMaintenance,
        inventory.UncordonGpu,
        inventory.UncordonNode,
        inventory.UndoMark,
        inventory.Unvouch,
        inventory.Vouch,
        scheduling.Acknowledge,
        scheduling.Adopt,
        scheduling.Allow,
        scheduling.CancelBooking,
        scheduling.ExtendJob,
        scheduling.ForceRelease,
        scheduling.ReviseJob,
        scheduling.StopJob,
    )
}
