# exserve serve serve_config.yaml, or plain Ray Serve: serve run serve_config.yaml
# docs/configuration.md lists every setting.

http_options:
  host: 127.0.0.1  # Without this, serve run listens on every interface.
  port: 8000

applications:
  - name: exserve
    route_prefix: /
    import_path: exserve.deployments.app:build
    args:
      ingress:
        replicas: 2
      # The two models share one GPU. Where there is none, they run on the CPU, with one
      # thread each: raise num_cpus for more.
      models:
        smollm2-360m:
          model: HuggingFaceTB/SmolLM2-360M-Instruct
          cache_tokens: 16k
          ray_actor_options:
            num_gpus: 0.5
            num_cpus: 0.5
        smollm2-135m:
          model: HuggingFaceTB/SmolLM2-135M-Instruct
          cache_tokens: 16k
          autoscaling:  # Asleep until its first request, and again after ten idle minutes.
            min_replicas: 0
            max_replicas: 1
          ray_actor_options:
            num_gpus: 0.5
            num_cpus: 0.5
