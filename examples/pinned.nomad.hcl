# Runs on these two cards and no others. If either is held, the job waits and names the holder.
locals {
  cards = [
    "GPU-9b5df054-6f08-f35c-9c4c-5709b19efea5",
    "GPU-1846fc5f-8c71-bfab-00e1-9c190dd88ed7",
  ]
}

job "pinned" {
  type = "batch"

  group "render" {
    task "render" {
      driver = "docker"

      config {
        image   = "nvidia/cuda:12.4.1-base-ubuntu22.04"
        command = "nvidia-smi"
        args    = ["-L"]
      }

      resources {
        cpu    = 1000
        memory = 1024

        device "nvidia/gpu/NVIDIA GeForce RTX 2070 SUPER" {
          count = length(local.cards)

          constraint {
            attribute = "${device.ids}"
            operator  = "set_contains"
            value     = join(",", local.cards)
          }
        }
      }
    }
  }
}
