# Replicas of a model server, each on a node of its own, on H100s where some are free.
variable "replicas" {
  type    = number
  default = 2
}

variable "gpu_memory_gib" {
  type    = number
  default = 20
}

job "serving" {
  group "server" {
    count = var.replicas

    constraint {
      distinct_hosts = true
    }

    task "server" {
      driver = "docker"

      config {
        image = "vllm/vllm-openai:latest"
      }

      resources {
        cpu    = 4000
        memory = 16384

        device "nvidia/gpu" {
          constraint {
            attribute = "${device.attr.memory}"
            operator  = ">="
            value     = "${var.gpu_memory_gib} GiB"
          }

          affinity {
            attribute = "${device.model}"
            regexp    = "H100"
            weight    = 80
          }
        }
      }
    }
  }
}
