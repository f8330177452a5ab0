# From the root of a clone, with IMAGE set to what you built from the Dockerfile:
#   prefect deploy --name docker --prefect-file deployments/containers/prefect.yaml
# docs/deployment.md says what each of the three needs.
name: prefect-gpusafe

pull:
  - prefect.deployments.steps.set_working_directory:
      directory: /app

definitions:
  nightly: &nightly
    entrypoint: flows/retrain.py:retrain
    tags: [gpusafe] # for ../automations.yaml
    parameters:
      start_from: promoted
      models: /data/models
    schedules:
      - cron: "0 2 * * *"
        timezone: UTC

deployments:
  # A container with all GPUs of the worker's machine, and an embedded Ray.
  - <<: *nightly
    name: docker
    work_pool:
      name: docker
      job_variables:
        image: "{{ $IMAGE }}"
        image_pull_policy: IfNotPresent
        auto_remove: true
        volumes:
          - gpusafe-data:/data # A named volume outlives its containers.
          - /etc/gpusafe/secrets:/run/secrets:ro
        env:
          PREFECT_GPUSAFE_STORAGE: /data/checkpoints
          PREFECT_GPUSAFE_GPU_LOCK_FILE: /data/gpus.lock # so that two containers do not take one GPU
          PREFECT_FLOW_RUN_EXECUTE_SIGTERM_BEHAVIOR: reschedule # `docker stop --time 60` then lets the ranks save.
          AWS_SHARED_CREDENTIALS_FILE: /run/secrets/aws-credentials
          HF_TOKEN_PATH: /run/secrets/hf-token
        container_create_kwargs:
          device_requests: [{ Driver: nvidia, Count: -1, Capabilities: [[gpu]] }]
          shm_size: 16g # for NCCL, data loaders and Ray's objects
          ulimits: [{ Name: memlock, Soft: -1, Hard: -1 }] # for the snapshots' registered memory
          init: true

  # A pod with GPUs, and an embedded Ray. The pool has job-template.json.
  - <<: *nightly
    name: kubernetes
    work_pool:
      name: kubernetes
      job_variables:
        image: "{{ $IMAGE }}"
        gpus: 2
        tolerations: [{ key: nvidia.com/gpu, operator: Exists, effect: NoSchedule }]
        cpus: 8
        memory: 64Gi # It includes the shared memory, and the snapshots.
        shared_memory: 16Gi
        env:
          PREFECT_GPUSAFE_STORAGE: /data/checkpoints

  # A small pod of the same pool, which trains on the cluster of raycluster.yaml.
  - <<: *nightly
    name: kuberay
    work_pool:
      name: kubernetes
      job_variables:
        image: "{{ $IMAGE }}"
        env:
          PREFECT_GPUSAFE_ADDRESS: ray://gpusafe-head-svc:10001
          PREFECT_GPUSAFE_STORAGE: /data/checkpoints
          RAY_AUTH_MODE: token
