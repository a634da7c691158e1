"""The least RBAC rules for reading a cluster."""

READ_RULES = [
    {"apiGroups": [""], "resources": ["nodes", "pods"], "verbs": ["list", "watch"]},
    {
        "apiGroups": ["resource.k8s.io"],
        "resources": ["resourceslices", "resourceclaims"],
        "verbs": ["list", "watch"],
    },
]
