"""Running models where they are deployed: in WebAssembly, on OpenVINO, and on an emulated Arm CPU."""
