"""How large a job may be. Each limit is far above real jobs. See docs/reference/jobs.md."""

MAX_JOB_BYTES = 1024 * 1024
MAX_NESTING = 64
MAX_NAME_LENGTH = 200

MAX_HCL_TOKENS = 30_000
MAX_EXPRESSION_DEPTH = 100  # includes the locals that an expression refers to
MAX_EXPRESSION_STEPS = 200_000

MAX_ALLOCATIONS = 100_000
MAX_ALLOCATIONS_WITH_NO_GPU = 5000  # otherwise a fleet would have room for millions
MAX_WEIGHTLESS_ALLOCATIONS = 1000  # these take no resources, so no fleet would ever be full
MAX_GROUPS = 500
MAX_TASKS_PER_GROUP = 64
MAX_DEVICE_BLOCKS_PER_GROUP = 64
MAX_GPUS_PER_ALLOCATION = 1024
MAX_RULES = 2000  # constraints, affinities, spreads, their targets, volumes and host networks
MAX_LIST_ITEMS = 1024  # datacenters, UUIDs, hardware targets
MAX_AMOUNT = 10**9  # MHz or MiB
MAX_WARNINGS = 20
