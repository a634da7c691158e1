apiVersion: v2
name: gpuledger
description: gpuledger's agent on every GPU node, and the service account of the cluster's mirror
type: application
version: 0.1.0
