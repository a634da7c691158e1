job "calibrate-stereo" {
  group "cameras" {
    task "calibrate" {
      driver = "docker"

      config {
        image = "registry.example.com/vision/calibrate:3"
      }

      resources {
        cpu    = 1000
        memory = 1024

        # The rig's results are only comparable on these two cards.
        device "nvidia/gpu" {
          count = 2

          constraint {
            attribute = "${device.ids}"
            operator  = "set_contains"
            value     = "GPU-9b5df054-6f08-f35c-9c4c-5709b19efea5,GPU-1846fc5f-8c71-bfab-00e1-9c190dd88ed7"
          }
        }
      }
    }
  }
}
