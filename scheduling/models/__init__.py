from scheduling.models.acting import Removal, SchedulerAction
from scheduling.models.allocations import Allocation, Evidence, Holding, Occupation, Tenure
from scheduling.models.bookings import BookedGpu, Booking
from scheduling.models.findings import AllowRule, Finding
from scheduling.models.handover import HandedInstance, HandedJob, Handover, Offer
from scheduling.models.jobs import Job, new_id
from scheduling.models.policy import Policy, RecentUse
from scheduling.models.queue import StoredGuards, UnfinishedStop
from scheduling.models.sightings import EarlySighting
from scheduling.models.starting import Start, Unit, Workplace, WorkplaceCheck
from scheduling.models.stop_warnings import StopWarning
from scheduling.models.teams import TeamRule

__all__ = [
    "Allocation",
    "AllowRule",
    "BookedGpu",
    "Booking",
    "EarlySighting",
    "Evidence",
    "Finding",
    "HandedInstance",
    "HandedJob",
    "Handover",
    "Holding",
    "Job",
    "Occupation",
    "Offer",
    "Policy",
    "RecentUse",
    "Removal",
    "SchedulerAction",
    "Start",
    "StopWarning",
    "StoredGuards",
    "TeamRule",
    "Tenure",
    "UnfinishedStop",
    "Unit",
    "Workplace",
    "WorkplaceCheck",
    "new_id",
]
