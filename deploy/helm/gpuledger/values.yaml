# The image that you built from deploy/agent.Containerfile, with its tag or digest.
image: ""
imagePullPolicy: IfNotPresent
imagePullSecrets: []

# The gpuledger server's URL, as the nodes reach it.
server: ""
# The SHA-256 of the server's certificate authority. Every token of that server ends with it.
caPin: ""
# The issuer's certificate in PEM, if the server or its proxy has a certificate from your own.
serverIssuer: ""
# The name of this cluster's mirror on the server.
mirror: ""

mirrorAccount:
  # Whether to make a service account, with a token, for the mirror.
  create: true
  # What that account may do besides reading: cordon, stop or both.
  may: []

# The port on each node that the server polls.
port: 9479
# Where the GPU Operator mounts its driver container. The host's own driver is tried next.
driverRoot: /run/nvidia/driver
# The folder on each node for its key and its count of Xids.
stateDir: /var/lib/gpuledger-pod

# The GPU Operator sets this label. Set it to null to choose nodes in another way.
nodeSelector:
  nvidia.com/gpu.present: "true"
affinity: {}
# A node that is tainted or drained for a fault is the one that most needs watching.
tolerations:
  - operator: Exists
priorityClassName: system-node-critical
resources:
  requests:
    cpu: 100m  # its share of a busy node, where a poll must still end in seconds
    memory: 64Mi
maxUnavailable: 10%
podLabels: {}
podAnnotations: {}
# More flags for the agent, such as --datacenter=east.
extraArgs: []
extraEnv: []
