"""Where and how compiled steps run: the platform, threads, meshes and the executor."""
