from ray_cluster import ray_cluster, shared_ray_cluster  # noqa: F401
